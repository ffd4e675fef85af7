//! Applies tenants' quotas: on requests each second, on stored bytes, and on what the scheduler may start.

mod allowance;
mod enforcer;
#[cfg(test)]
mod tests;

pub(crate) use self::allowance::Allowance;
pub use self::enforcer::QuotaEnforcer;
pub(crate) use self::enforcer::{UnfinishedWork, Unrecorded};
