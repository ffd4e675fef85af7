//! Keeps requests that arrive together from passing a tenant's quota on stored bytes together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use embercell_policy::config::mib_to_bytes;
use embercell_sys::threads::lock;

use crate::error::Error;

/// For each tenant, the bytes that requests have brought in.
#[derive(Clone, Default)]
pub struct Intake(Arc<Mutex<BTreeMap<String, Received>>>);

/// Both only rise. The difference is on its way to disk, and in no record yet.
#[derive(Default)]
struct Received {
    by_all: u64,
    by_finished: u64,
}

/// One request's part of its tenant's stored bytes. Keep it until those bytes are on record.
pub struct Allowance {
    intake: Intake,
    tenant: String,
    /// The bytes up to here are counted in `quota` already. All since, from any request, count against what is free.
    baseline: u64,
    /// The quota, and how much of it was free when the request began.
    quota: Option<(u32, u64)>,
    taken: u64,
}

impl Intake {
    pub fn begin(&self, tenant: &str) -> Allowance {
        let baseline = lock(&self.0).get(tenant).map_or(0, |received| received.by_finished);
        Allowance { intake: self.clone(), tenant: tenant.to_owned(), baseline, quota: None, taken: 0 }
    }
}

impl Allowance {
    /// Without this call it has no limit.
    pub fn limit(&mut self, quota_mib: u32, stored_bytes: u64) {
        self.quota = Some((quota_mib, mib_to_bytes(quota_mib).saturating_sub(stored_bytes)));
    }

    /// For a sandbox's saved state. The caller cannot make that smaller, so it never fails as too large an input.
    pub fn take_for_saving(&mut self, bytes: u64) -> Result<(), Error> {
        self.take(bytes).map_err(|error| match error {
            Error::InputTooLarge { limit_mib, .. } => {
                Error::OverQuota { name: "stored_mib", quota: limit_mib }
            }
            other => other,
        })
    }

    pub fn take(&mut self, bytes: u64) -> Result<(), Error> {
        let Some((quota, free)) = self.quota else { return Ok(()) };
        if self.taken + bytes > mib_to_bytes(quota) {
            return Err(Error::InputTooLarge { limit_mib: quota, setting: "the tenant's quotas.stored_mib" });
        }
        let mut tenants = lock(&self.intake.0);
        let received = tenants.entry(self.tenant.clone()).or_default();
        if received.by_all - self.baseline + bytes > free {
            return Err(Error::OverQuota { name: "stored_mib", quota });
        }
        received.by_all += bytes;
        self.taken += bytes;
        Ok(())
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        if let Some(received) = lock(&self.intake.0).get_mut(&self.tenant) {
            received.by_finished += self.taken;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_began_together_share_what_was_free_even_after_one_has_ended() {
        let intake = Intake::default();
        let [mut first, mut second] = [(); 2].map(|()| intake.begin("a"));
        (first.quota, second.quota) = (Some((1, 100)), Some((1, 100)));
        first.take(60).unwrap();
        drop(first);
        assert!(matches!(second.take(60), Err(Error::OverQuota { .. })));
        second.take(40).unwrap();
    }
}
