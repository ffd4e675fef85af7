//! The quotas that refuse a request outright: its rate, the queue's length, and stored bytes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_policy::Caller;
use embercell_policy::config::mib_to_bytes;
use embercell_policy::resources::has_place_in_queue;
use embercell_sys::threads::lock;
use embercell_types::tenancy::{Quotas, Role};
use tokio::time::Instant;

use super::queue::Reservation;
use super::{Error, Service};

/// A tenant may spend one second's requests at once.
const BURST: Duration = Duration::from_secs(1);

/// For each tenant, the time up to which its requests have used up its rate.
#[derive(Default)]
pub struct Rates(Mutex<BTreeMap<String, Instant>>);

impl Rates {
    fn take(&self, tenant: &str, per_second: u32) -> bool {
        let (now, mut tenants) = (Instant::now(), lock(&self.0));
        let used_until = tenants.entry(tenant.to_owned()).or_insert(now);
        let next = now.max(*used_until) + BURST / per_second.max(1);
        if next <= now + BURST {
            *used_until = next;
        }
        next <= now + BURST
    }
}

/// For each tenant, the bytes that requests have brought in.
#[derive(Clone, Default)]
pub struct Intake(Arc<Mutex<BTreeMap<String, Brought>>>);

/// Both only rise. The difference is on its way to disk, and in no record yet.
#[derive(Default)]
struct Brought {
    by_all: u64,
    by_finished: u64,
}

/// One request's part of its tenant's stored bytes. Keep it until those bytes are on record.
pub struct Allowance {
    intake: Intake,
    tenant: String,
    /// What was brought before this is in `room` already. All since, by any request, counts against it.
    baseline: u64,
    /// The quota, and how much of it was free when the request began.
    room: Option<(u32, u64)>,
    taken: u64,
}

impl Intake {
    fn begin(&self, tenant: &str) -> Allowance {
        let baseline = lock(&self.0).get(tenant).map_or(0, |brought| brought.by_finished);
        Allowance { intake: self.clone(), tenant: tenant.to_owned(), baseline, room: None, taken: 0 }
    }
}

impl Allowance {
    /// For bytes that no request brought, and that no caller can make fewer.
    pub fn take_for_saving(&mut self, bytes: u64) -> Result<(), Error> {
        self.take(bytes).map_err(|error| match error {
            Error::InputTooLarge { limit_mib, .. } => {
                Error::OverQuota { name: "stored_mib", quota: limit_mib }
            }
            other => other,
        })
    }

    pub fn take(&mut self, bytes: u64) -> Result<(), Error> {
        let Some((quota, free)) = self.room else { return Ok(()) };
        if self.taken + bytes > mib_to_bytes(quota) {
            return Err(Error::InputTooLarge { limit_mib: quota, setting: "the tenant's quotas.stored_mib" });
        }
        let mut tenants = lock(&self.intake.0);
        let brought = tenants.entry(self.tenant.clone()).or_default();
        if brought.by_all - self.baseline + bytes > free {
            return Err(Error::OverQuota { name: "stored_mib", quota });
        }
        brought.by_all += bytes;
        self.taken += bytes;
        Ok(())
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        if let Some(brought) = lock(&self.intake.0).get_mut(&self.tenant) {
            brought.by_finished += self.taken;
        }
    }
}

impl Service {
    pub(super) fn quotas_of(&self, caller: &Caller) -> Quotas {
        caller.settings.quotas.or(self.config().quotas)
    }

    pub(super) async fn quotas_of_tenant(&self, tenant: &str) -> Result<Quotas, Error> {
        Ok(self.settings_of(tenant).await?.quotas.or(self.config().quotas))
    }

    /// Counts one request against the caller's tenant. An operator's are free.
    pub async fn count_request(&self, caller: &Caller) -> Result<(), Error> {
        let (tenant, is_free) = (&caller.key.tenant, caller.key.role == Role::Operator || caller.was_sent_on);
        let Some(quota) = self.quotas_of(caller).requests_per_second.filter(|_| !is_free) else {
            return Ok(());
        };
        let is_within = match self.fleet {
            Some(_) => self.store.settings().spend_rate(tenant, BURST / quota.max(1), BURST).await?,
            None => self.rates.take(tenant, quota),
        };
        if is_within { Ok(()) } else { Err(Error::RateLimited(quota)) }
    }

    /// A task that can start at once takes no place in the queue. A fleet's store checks its own.
    pub(super) fn check_queue_length(
        &self,
        tenant: &str,
        quotas: Quotas,
        reservation: &Reservation,
    ) -> Result<(), Error> {
        let ((own, all), capacity) = (self.queue.waiting(tenant), self.config().capacity.queued_tasks);
        match quotas.queued_tasks {
            _ if !reservation.must_wait() || self.fleet.is_some() => Ok(()),
            Some(quota) if own > quota as usize => Err(Error::OverQuota { name: "queued_tasks", quota }),
            quota
                if !has_place_in_queue(
                    capacity,
                    all.saturating_sub(1) as u64,
                    own.saturating_sub(1) as u64,
                    quota.is_some(),
                ) =>
            {
                Err(Error::QueueFull)
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn allowance(&self, tenant: &str, quotas: Quotas) -> Result<Allowance, Error> {
        let mut allowance = self.intake.begin(tenant);
        if let Some(quota) = quotas.stored_mib {
            allowance.room =
                Some((quota, mib_to_bytes(quota).saturating_sub(self.stored_bytes(tenant).await?)));
        }
        Ok(allowance)
    }

    /// What is on record, and what unfinished tasks hold. An upload counts once, however many hold it.
    pub(super) async fn stored_bytes(&self, tenant: &str) -> Result<u64, Error> {
        let (mut unfinished, mut requests, mut held_uploads) = (0, 0, BTreeMap::new());
        for live in lock(&self.live).values() {
            let task = live.task.borrow();
            if task.tenant == tenant && !task.done {
                unfinished += task.stored_bytes() + live.stdin.appended_bytes();
                requests += live.plan.request_bytes;
                held_uploads.extend(live.plan.uploads.clone());
            }
        }
        let on_record = async {
            Ok::<_, Error>(self.store.tenants().get(tenant).await?.map_or(0, |tenant| tenant.stored_bytes))
        };
        if self.fleet.is_some() {
            let ([.., requests], uploads) = (
                self.store.placements().usage_of(Some(tenant)).await?,
                self.store.placements().held_upload_bytes(tenant).await?,
            );
            return Ok(on_record.await? + unfinished + requests + uploads);
        }
        if !held_uploads.is_empty() {
            for id in self.store.uploads().ids(Some(tenant)).await? {
                held_uploads.remove(&id);
            }
        }
        Ok(on_record.await?
            + unfinished
            + requests
            + self.lasting.queued_input_bytes(tenant)
            + held_uploads.values().sum::<u64>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_tenant_gets_a_burst_and_then_its_rate() {
        let rates = Rates::default();
        let allowed = |tenant| (0..100).filter(|_| rates.take(tenant, 10)).count();
        assert_eq!([allowed("a"), allowed("a"), allowed("b")], [10, 0, 10]);
        tokio::time::advance(Duration::from_millis(300)).await;
        assert_eq!(allowed("a"), 3);
        tokio::time::advance(Duration::from_secs(3600)).await;
        assert_eq!(allowed("a"), 10);
    }

    #[test]
    fn requests_that_began_together_share_what_was_free_even_after_one_has_ended() {
        let intake = Intake::default();
        let [mut first, mut second] = [(); 2].map(|()| intake.begin("a"));
        (first.room, second.room) = (Some((1, 100)), Some((1, 100)));
        first.take(60).unwrap();
        drop(first);
        assert!(matches!(second.take(60), Err(Error::OverQuota { .. })));
        second.take(40).unwrap();
    }
}
