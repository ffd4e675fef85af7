//! Why a caller's request was not carried out.

use crate::policy::Refusal;
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("there is no such {0}")]
    NotFound(&'static str),
    #[error("the task is not done; cancel it first")]
    NotDone,
    #[error("the task's standard input is closed; it stays open with `stdin_open`, until the task is done")]
    StdinClosed,
    #[error("offset is past the end, which is at {size_bytes}")]
    OffsetPastEnd { size_bytes: u64 },
    #[error("the task was run again, and its output starts anew")]
    Retried,
    #[error("this Idempotency-Key was used with a different request")]
    IdempotencyKeyReused,
    #[error("the input is larger than {limit_mib} MiB ({setting})")]
    InputTooLarge { limit_mib: u32, setting: &'static str },
    #[error("the tenant is at its quota: {name} is {quota}")]
    OverQuota { name: &'static str, quota: u32 },
    #[error("the tenant is at its quota: requests_per_second is {0}")]
    RateLimited(u32),
    #[error("a tenant of that name exists")]
    TenantExists,
    #[error("the tenant has a secret of that name; replace it, or delete it first")]
    SecretExists,
    #[error("the tenant has tasks or uploads; delete them first")]
    TenantNotEmpty,
    #[error("the request's body broke off: {0}")]
    BodyBroken(std::io::Error),
    #[error("the queue is full (capacity.queued_tasks)")]
    QueueFull,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Error {
    pub(crate) fn check_input_size(bytes: u64, limit_mib: u32) -> Result<(), Self> {
        match bytes <= crate::config::mib_to_bytes(limit_mib) {
            true => Ok(()),
            false => Err(Self::InputTooLarge { limit_mib, setting: "limits.input_mib" }),
        }
    }
}
