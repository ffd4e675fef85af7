//! Decides when a task or a sandbox may start.
//!
//! Each tenant has a queue of its own, in order of arrival. Resources that come free go to the tenant that
//! holds the fewest CPUs, and among equals to the one that was served longest ago.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use embercell_policy::fairness::Availability;
use embercell_policy::resources::Resources;
use embercell_sys::threads::lock;
use embercell_types::record::Size;
use embercell_types::tenancy::Quotas;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskCounts {
    pub queued: usize,
    pub running: usize,
    /// Done, with a sandbox that is still being removed.
    pub clearing: usize,
}

/// Why waiting would never help.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum NeverFits {
    #[error("its size is beyond its tenant's quotas")]
    Quota,
    #[error("its size is beyond this host's capacity")]
    Host,
}

type Grant = oneshot::Sender<Result<(), NeverFits>>;

pub struct Scheduler {
    inner: Mutex<Inner>,
    freed: Notify,
}

struct Inner {
    capacity: Resources,
    free_disk_mib: Box<dyn Fn() -> u64 + Send>,
    held: Resources,
    /// Numbers reservations, and the turns that tenants get.
    clock: u64,
    tenants: BTreeMap<String, TenantQueue>,
}

#[derive(Default)]
struct TenantQueue {
    allowed: Resources,
    held: Resources,
    last_served: u64,
    waiting: BTreeMap<u64, (Resources, Grant)>,
    /// These wait for an image or a fleet's quota first, and hold up no other.
    blocked: BTreeMap<u64, (Resources, Grant)>,
    running: BTreeMap<u64, Resources>,
    clearing: BTreeMap<u64, Resources>,
    /// The reservations of long-lived sandboxes, which may be held for days. Each has the MiB that were allocated
    /// for its disk.
    long_lived: BTreeMap<u64, u64>,
}

impl Scheduler {
    pub fn new(capacity: Resources, free_disk_mib: impl Fn() -> u64 + Send + 'static) -> Arc<Self> {
        let free_disk_mib = Box::new(free_disk_mib);
        let inner =
            Inner { capacity, free_disk_mib, held: Resources::default(), clock: 0, tenants: BTreeMap::new() };
        Arc::new(Self { inner: Mutex::new(inner), freed: Notify::new() })
    }

    /// How many tasks wait: the tenant's, and everyone's.
    pub fn waiting(&self, tenant: &str) -> (usize, usize) {
        let tenants = &lock(&self.inner).tenants;
        (tenants.get(tenant).map_or(0, TenantQueue::queued), tenants.values().map(TenantQueue::queued).sum())
    }

    /// One tenant's, or everyone's.
    pub fn counts(&self, tenant: Option<&str>) -> TaskCounts {
        let mut counts = TaskCounts::default();
        for (_, queue) in
            lock(&self.inner).tenants.iter().filter(|(name, _)| tenant.is_none_or(|only| only == *name))
        {
            counts.queued += queue.queued();
            counts.running += queue.running.len();
            counts.clearing += queue.clearing.len();
        }
        counts
    }

    /// What runs already keeps its resources.
    pub fn set_capacity(&self, capacity: Resources) {
        let mut inner = lock(&self.inner);
        inner.capacity = capacity;
        inner.grant_next();
    }

    pub fn held(&self) -> Resources {
        lock(&self.inner).held
    }

    /// The most that one task could get, were all that run now to end.
    pub fn capacity_when_idle(&self) -> Resources {
        let inner = lock(&self.inner);
        Resources {
            disk_mib: inner.capacity.disk_mib.min((inner.free_disk_mib)() + inner.held.disk_mib),
            ..inner.capacity
        }
    }

    /// Nothing is available now if work is waiting for it.
    pub fn availability(&self) -> Availability {
        let inner = lock(&self.inner);
        let host = inner.host();
        let in_time = host.minus(inner.held_for_long());
        let has_waiters =
            inner.tenants.values().filter_map(TenantQueue::next_need).any(|need| in_time.holds(need));
        Availability { now: if has_waiters { Resources::default() } else { host.minus(inner.held) }, in_time }
    }

    /// Only one task may wait here.
    pub async fn until_resources_are_freed(&self) {
        self.freed.notified().await;
    }

    /// Nothing signals that disk space has come free.
    pub fn recheck(&self) {
        lock(&self.inner).grant_next();
    }

    pub fn tenants(&self) -> Vec<String> {
        lock(&self.inner).tenants.keys().cloned().collect()
    }

    /// They also apply to the work that is waiting. A tenant with no quotas set may run nothing.
    pub fn set_quotas(&self, tenant: &str, quotas: &Quotas) {
        let mut inner = lock(&self.inner);
        inner.tenants.entry(tenant.to_owned()).or_default().allowed = Resources::allowed_by(quotas);
        inner.grant_next();
    }

    pub fn enter(self: &Arc<Self>, tenant: &str, size: Size) -> Reservation {
        let reservation = self.enter_blocked(tenant, size);
        reservation.unblock();
        reservation
    }

    /// For work that is running already. It is granted even if the host is full.
    pub fn enter_running(self: &Arc<Self>, tenant: &str, size: Size) -> Reservation {
        let reservation = self.enter_blocked(tenant, size);
        let inner = &mut *lock(&self.inner);
        if let Some(queue) = inner.tenants.get_mut(tenant)
            && let Some((need, _)) = queue.blocked.remove(&reservation.number)
        {
            (inner.held, queue.held) = (inner.held.plus(need), queue.held.plus(need));
            queue.running.insert(reservation.number, need);
        }
        reservation
    }

    /// It counts as queued, but cannot be granted until it is unblocked.
    pub fn enter_blocked(self: &Arc<Self>, tenant: &str, size: Size) -> Reservation {
        let (grant, granted) = oneshot::channel();
        let mut inner = lock(&self.inner);
        inner.clock += 1;
        let number = inner.clock;
        inner
            .tenants
            .entry(tenant.to_owned())
            .or_default()
            .blocked
            .insert(number, (Resources::for_one(size), grant));
        Reservation { scheduler: Arc::clone(self), tenant: tenant.to_owned(), number, granted }
    }
}

impl TenantQueue {
    fn queued(&self) -> usize {
        self.waiting.len() + self.blocked.len()
    }

    fn held_for_long(&self) -> Resources {
        self.long_lived
            .keys()
            .filter_map(|number| self.running.get(number).copied())
            .fold(Resources::default(), Resources::plus)
    }

    /// What its first task needs, unless that must wait for the tenant's own tasks.
    fn next_need(&self) -> Option<Resources> {
        let (need, _) = self.waiting.values().next()?;
        (self.running.is_empty() || self.allowed.holds(self.held.plus(*need))).then_some(*need)
    }
}

impl Inner {
    /// A task's disk is sparse, and may yet take its whole size from the free space. A sandbox's has taken it.
    fn host(&self) -> Resources {
        let allocated_mib: u64 = self.tenants.values().flat_map(|queue| queue.long_lived.values()).sum();
        Resources {
            disk_mib: self.capacity.disk_mib.min((self.free_disk_mib)().saturating_add(allocated_mib)),
            ..self.capacity
        }
    }

    fn held_for_long(&self) -> Resources {
        self.tenants.values().map(TenantQueue::held_for_long).fold(Resources::default(), Resources::plus)
    }

    fn grant_next(&mut self) {
        if self.tenants.values().all(|queue| queue.waiting.is_empty()) {
            return;
        }
        let (free_disk_mib, host) = ((self.free_disk_mib)(), self.host());
        loop {
            let long_lived = self.held_for_long();
            let ready = self.tenants.values_mut().filter_map(|queue| Some((queue.next_need()?, queue)));
            // One that would not fit even if every task ended may wait for days, and must not make others wait with it.
            let can_fit = |need: Resources| host.holds(long_lived.plus(need)) || !self.capacity.holds(need);
            let ready = ready.filter(|(need, _)| need.disk_mib <= free_disk_mib && can_fit(*need));
            let Some((need, queue)) = ready
                .min_by_key(|(_, queue)| embercell_policy::fairness::rank(queue.held, queue.last_served))
            else {
                return;
            };
            let verdict = match host.holds(self.held.plus(need)) {
                _ if !queue.allowed.holds(need) => Err(NeverFits::Quota),
                _ if !self.capacity.holds(need) => Err(NeverFits::Host),
                true => Ok(()),
                // Nobody overtakes the tenant whose turn it is, so small tasks cannot starve a large one.
                false => return,
            };
            let Some((number, (_, grant))) = queue.waiting.pop_first() else { return };
            if verdict.is_ok() {
                self.clock += 1;
                (self.held, queue.held, queue.last_served) =
                    (self.held.plus(need), queue.held.plus(need), self.clock);
                queue.running.insert(number, need);
            }
            let _ = grant.send(verdict);
        }
    }
}

/// A place in the queue, and then the resources themselves. Dropping it gives up either.
pub struct Reservation {
    scheduler: Arc<Scheduler>,
    tenant: String,
    number: u64,
    granted: oneshot::Receiver<Result<(), NeverFits>>,
}

impl Reservation {
    pub fn must_wait(&self) -> bool {
        self.granted.is_empty()
    }

    pub fn mark_long_lived(&self, allocated_disk_mib: u64) {
        let inner = &mut *lock(&self.scheduler.inner);
        inner
            .tenants
            .entry(self.tenant.clone())
            .or_default()
            .long_lived
            .insert(self.number, allocated_disk_mib);
        inner.grant_next();
    }

    pub fn allocated_disk_mib(&self) -> u64 {
        let inner = lock(&self.scheduler.inner);
        inner
            .tenants
            .get(&self.tenant)
            .and_then(|queue| queue.long_lived.get(&self.number))
            .copied()
            .unwrap_or(0)
    }

    /// Gives up what it has, and returns a blocked one in its place.
    pub fn blocked_again(self, size: Size) -> Self {
        self.scheduler.enter_blocked(&self.tenant, size)
    }

    pub fn unblock(&self) {
        let inner = &mut *lock(&self.scheduler.inner);
        if let Some(queue) = inner.tenants.get_mut(&self.tenant)
            && let Some(entry) = queue.blocked.remove(&self.number)
        {
            queue.waiting.insert(self.number, entry);
            inner.grant_next();
        }
    }

    pub async fn until_granted(&mut self) -> Result<(), NeverFits> {
        self.unblock();
        (&mut self.granted).await.unwrap_or(Err(NeverFits::Host))
    }

    /// For once its guest has stopped. It keeps only the host's memory and disk, until the instance is destroyed.
    pub fn wind_down(&self) {
        let inner = &mut *lock(&self.scheduler.inner);
        if let Some(queue) = inner.tenants.get_mut(&self.tenant)
            && let Some(held) = queue.running.remove(&self.number)
        {
            let kept = Resources { tasks: 0, cpus: 0, ..held };
            (queue.held, inner.held) = (queue.held.minus(held), inner.held.minus(held).plus(kept));
            queue.clearing.insert(self.number, kept);
            self.scheduler.freed.notify_one();
            inner.grant_next();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let inner = &mut *lock(&self.scheduler.inner);
        if let Some(queue) = inner.tenants.get_mut(&self.tenant) {
            queue.waiting.remove(&self.number);
            queue.blocked.remove(&self.number);
            queue.long_lived.remove(&self.number);
            let [running, clearing] = [&mut queue.running, &mut queue.clearing]
                .map(|holders| holders.remove(&self.number).unwrap_or_default());
            (queue.held, inner.held) = (queue.held.minus(running), inner.held.minus(running).minus(clearing));
        }
        self.scheduler.freed.notify_one();
        inner.grant_next();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SMALL: Size = Size { cpus: 1, memory_mib: 100, disk_mib: 10 };

    fn queue(cpus: u64, free_disk_mib: u64) -> Arc<Scheduler> {
        let queue = Scheduler::new(
            Resources { tasks: u64::MAX, cpus, memory_mib: 1000, disk_mib: u64::MAX },
            move || free_disk_mib,
        );
        ["a", "b", "c"].into_iter().for_each(|tenant| queue.set_quotas(tenant, &Quotas::default()));
        queue
    }

    #[test]
    fn a_tenants_tasks_start_in_order_as_resources_come_free() {
        let queue = queue(8, 1000);
        let [first, large, small, last] =
            [600, 900, 100, 100].map(|memory_mib| queue.enter("a", Size { memory_mib, ..SMALL }));
        assert_eq!([&first, &large, &small].map(Reservation::must_wait), [false, true, true]);
        drop(first);
        assert_eq!([&large, &small, &last].map(Reservation::must_wait), [false, false, true]);
    }

    #[tokio::test]
    async fn a_blocked_task_is_queued_and_holds_nobody_up() {
        let queue = queue(1, 1000);
        let (mut blocked, later) = (queue.enter_blocked("a", SMALL), queue.enter("a", SMALL));
        assert_eq!((blocked.must_wait(), later.must_wait(), queue.waiting("a")), (true, false, (1, 1)));
        drop(later);
        assert_eq!((blocked.until_granted().await, queue.waiting("a")), (Ok(()), (0, 0)));
    }

    #[test]
    fn others_wait_with_a_large_task_only_if_the_end_of_tasks_would_make_room_for_it() {
        let queue = queue(8, 1000);
        let [holder, large, small] = [("a", 500), ("b", 900), ("c", 100)]
            .map(|(tenant, memory_mib)| queue.enter(tenant, Size { memory_mib, ..SMALL }));
        assert!(small.must_wait());
        holder.mark_long_lived(0);
        assert_eq!([&large, &small].map(Reservation::must_wait), [true, false]);
        drop(holder);
        assert!(!large.must_wait());
    }

    #[test]
    fn a_tenant_at_its_quota_holds_nobody_else_up() {
        for quotas in [
            Quotas { running_tasks: Some(1), ..Quotas::default() },
            Quotas { cpus: Some(1), ..Quotas::default() },
            Quotas { memory_mib: Some(199), ..Quotas::default() },
        ] {
            let queue = queue(8, 1000);
            queue.set_quotas("a", &quotas);
            let reservations = ["a", "a", "b"].map(|tenant| queue.enter(tenant, SMALL));
            assert_eq!(reservations.each_ref().map(Reservation::must_wait), [false, true, false]);
            queue.set_quotas("a", &Quotas::default());
            assert!(!reservations[1].must_wait());
        }
    }

    #[tokio::test]
    async fn sparse_disks_count_in_full_and_what_can_never_fit_does_not_wait() {
        let queue = queue(8, 25);
        let reservations = [(); 3].map(|()| queue.enter("a", SMALL));
        assert_eq!(reservations.each_ref().map(Reservation::must_wait), [false, false, true]);
        drop(reservations);
        let [too_full, other] =
            [("b", 26), ("c", 10)].map(|(tenant, disk_mib)| queue.enter(tenant, Size { disk_mib, ..SMALL }));
        assert_eq!([&too_full, &other].map(Reservation::must_wait), [true, false]);
        drop((too_full, other));
        assert_eq!(queue.enter("a", Size { cpus: 9, ..SMALL }).until_granted().await, Err(NeverFits::Host));
        queue.set_quotas("a", &Quotas { memory_mib: Some(99), ..Quotas::default() });
        assert_eq!(queue.enter("a", SMALL).until_granted().await, Err(NeverFits::Quota));
        assert_eq!(lock(&queue.inner).held, Resources::default());
    }

    #[test]
    fn a_sandbox_that_is_being_removed_holds_memory_and_nothing_else() {
        let queue = queue(1, 1000);
        queue.set_quotas("a", &Quotas { running_tasks: Some(1), ..Quotas::default() });
        let [first, second, third] =
            [500, 500, 100].map(|memory_mib| queue.enter("a", Size { memory_mib, ..SMALL }));
        first.wind_down();
        assert!(!second.must_wait());
        second.wind_down();
        assert_eq!(queue.counts(Some("a")), TaskCounts { queued: 1, running: 0, clearing: 2 });
        drop(first);
        assert!(!third.must_wait());
        drop((second, third));
        assert_eq!(lock(&queue.inner).held, Resources::default());
    }

    #[test]
    fn tenants_that_come_and_go_do_not_starve_one_that_waits() {
        let queue = queue(1, 1000);
        let [first, second] = ["b", "c"].map(|tenant| queue.enter(tenant, SMALL));
        drop(first);
        let [again, patient] = ["b", "a"].map(|tenant| queue.enter(tenant, SMALL));
        drop(second);
        assert_eq!([&again, &patient].map(Reservation::must_wait), [true, false]);
    }

    proptest! {
        #[test]
        fn two_hundred_queued_tasks_cost_another_tenant_one_free_slot(slots in 1..8usize, freed: prop::sample::Index) {
            let queue = queue(slots as u64, 1000);
            let mut flood: Vec<_> = (0..slots + 200).map(|_| queue.enter("a", SMALL)).collect();
            let newcomer = queue.enter("b", SMALL);
            prop_assert!(newcomer.must_wait());
            flood.remove(freed.index(slots));
            prop_assert!(!newcomer.must_wait());
        }
    }
}
