//! What the service is doing now.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Service;
use crate::policy::Caller;
use crate::pool::PoolStatus;
use crate::tenancy::Role;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    pub pools: Vec<PoolStatus>,
    pub tasks: TaskCounts,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskCounts {
    pub queued: usize,
    pub running: usize,
    /// Done, with a sandbox that is still being removed.
    pub clearing: usize,
}

impl Service {
    /// Only an operator learns of other tenants' tasks, or of the host's own affairs.
    pub fn status(&self, caller: &Caller) -> Status {
        let mut pools = self.pools.status();
        if caller.key.role < Role::Operator {
            pools.iter_mut().for_each(PoolStatus::redact);
        }
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pools,
            tasks: self.queue.counts(caller.scope().tenant),
        }
    }
}
