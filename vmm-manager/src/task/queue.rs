//! Decides when a task may start.
//!
//! Each tenant has a line of its own, in order of arrival. Room that comes free goes to the tenant that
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

type Call = oneshot::Sender<Result<(), NeverFits>>;

pub struct Scheduler(Mutex<Inner>, Notify);

struct Inner {
    capacity: Resources,
    free_disk_mib: Box<dyn Fn() -> u64 + Send>,
    held: Resources,
    /// Numbers tickets, and the turns that tenants get.
    clock: u64,
    tenants: BTreeMap<String, TenantQueue>,
}

#[derive(Default)]
struct TenantQueue {
    allowed: Resources,
    held: Resources,
    last_served: u64,
    waiting: BTreeMap<u64, (Resources, Call)>,
    /// They wait for something else first.
    aside: BTreeMap<u64, (Resources, Call)>,
    running: BTreeMap<u64, Resources>,
    clearing: BTreeMap<u64, Resources>,
    /// The tickets of long-lived sandboxes, whose room does not come free by waiting. Each has the MiB that its disk
    /// has taken from the free space ahead of its use.
    lasting: BTreeMap<u64, u64>,
}

impl Scheduler {
    pub fn new(capacity: Resources, free_disk_mib: impl Fn() -> u64 + Send + 'static) -> Arc<Self> {
        let free_disk_mib = Box::new(free_disk_mib);
        Arc::new(Self(
            Mutex::new(Inner {
                capacity,
                free_disk_mib,
                held: Resources::default(),
                clock: 0,
                tenants: BTreeMap::new(),
            }),
            Notify::new(),
        ))
    }

    /// How many tasks wait: the tenant's, and everyone's.
    pub fn waiting(&self, tenant: &str) -> (usize, usize) {
        let tenants = &lock(&self.0).tenants;
        (tenants.get(tenant).map_or(0, TenantQueue::queued), tenants.values().map(TenantQueue::queued).sum())
    }

    /// One tenant's, or everyone's.
    pub fn counts(&self, tenant: Option<&str>) -> TaskCounts {
        let mut counts = TaskCounts::default();
        for (_, queue) in
            lock(&self.0).tenants.iter().filter(|(name, _)| tenant.is_none_or(|only| only == *name))
        {
            counts.queued += queue.queued();
            counts.running += queue.running.len();
            counts.clearing += queue.clearing.len();
        }
        counts
    }

    /// What runs already keeps its room.
    pub fn set_capacity(&self, capacity: Resources) {
        let mut inner = lock(&self.0);
        inner.capacity = capacity;
        inner.call_next();
    }

    pub fn held(&self) -> Resources {
        lock(&self.0).held
    }

    /// The most that one task could get, were all that run now to end.
    pub fn capacity_when_idle(&self) -> Resources {
        let inner = lock(&self.0);
        Resources {
            disk_mib: inner.capacity.disk_mib.min((inner.free_disk_mib)() + inner.held.disk_mib),
            ..inner.capacity
        }
    }

    /// What waits here already comes before anything new.
    pub fn availability(&self) -> Availability {
        let inner = lock(&self.0);
        let host = inner.host();
        let in_time = host.minus(inner.held_for_long());
        let is_spoken_for =
            inner.tenants.values().filter_map(TenantQueue::next_need).any(|need| in_time.holds(need));
        Availability {
            now: if is_spoken_for { Resources::default() } else { host.minus(inner.held) },
            in_time,
        }
    }

    /// For one waiter.
    pub async fn until_room_is_freed(&self) {
        self.1.notified().await;
    }

    /// Nothing signals that disk space has come free.
    pub fn look_again(&self) {
        lock(&self.0).call_next();
    }

    pub fn tenants(&self) -> Vec<String> {
        lock(&self.0).tenants.keys().cloned().collect()
    }

    /// It holds for the tasks that already wait. A tenant with none set may run nothing.
    pub fn set_quotas(&self, tenant: &str, quotas: &Quotas) {
        let mut inner = lock(&self.0);
        inner.tenants.entry(tenant.to_owned()).or_default().allowed = Resources::allowed_by(quotas);
        inner.call_next();
    }

    pub fn enter(self: &Arc<Self>, tenant: &str, size: Size) -> Reservation {
        let reservation = self.enter_blocked(tenant, size);
        reservation.join_line();
        reservation
    }

    /// For a task that is running already. It has its room, whether or not there is any.
    pub fn seat(self: &Arc<Self>, tenant: &str, size: Size) -> Reservation {
        let reservation = self.enter_blocked(tenant, size);
        let inner = &mut *lock(&self.0);
        if let Some(queue) = inner.tenants.get_mut(tenant)
            && let Some((need, _)) = queue.aside.remove(&reservation.number)
        {
            (inner.held, queue.held) = (inner.held.plus(need), queue.held.plus(need));
            queue.running.insert(reservation.number, need);
        }
        reservation
    }

    /// It counts as queued, and takes its place in line once it waits to be called.
    pub fn enter_blocked(self: &Arc<Self>, tenant: &str, size: Size) -> Reservation {
        let (call, called) = oneshot::channel();
        let mut inner = lock(&self.0);
        inner.clock += 1;
        let number = inner.clock;
        inner
            .tenants
            .entry(tenant.to_owned())
            .or_default()
            .aside
            .insert(number, (Resources::for_one(size), call));
        Reservation { queue: Arc::clone(self), tenant: tenant.to_owned(), number, called }
    }
}

impl TenantQueue {
    fn queued(&self) -> usize {
        self.waiting.len() + self.aside.len()
    }

    fn held_for_long(&self) -> Resources {
        self.lasting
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
        let allocated_mib: u64 = self.tenants.values().flat_map(|queue| queue.lasting.values()).sum();
        Resources {
            disk_mib: self.capacity.disk_mib.min((self.free_disk_mib)().saturating_add(allocated_mib)),
            ..self.capacity
        }
    }

    fn held_for_long(&self) -> Resources {
        self.tenants.values().map(TenantQueue::held_for_long).fold(Resources::default(), Resources::plus)
    }

    fn call_next(&mut self) {
        if self.tenants.values().all(|queue| queue.waiting.is_empty()) {
            return;
        }
        let (free_disk_mib, host) = ((self.free_disk_mib)(), self.host());
        loop {
            let lasting = self.held_for_long();
            let ready = self.tenants.values_mut().filter_map(|queue| Some((queue.next_need()?, queue)));
            // One that would not fit even if every task ended may wait for days, and must not make others wait with it.
            let is_hopeful = |need: Resources| host.holds(lasting.plus(need)) || !self.capacity.holds(need);
            let ready = ready.filter(|(need, _)| need.disk_mib <= free_disk_mib && is_hopeful(*need));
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
            let Some((number, (_, call))) = queue.waiting.pop_first() else { return };
            if verdict.is_ok() {
                self.clock += 1;
                (self.held, queue.held, queue.last_served) =
                    (self.held.plus(need), queue.held.plus(need), self.clock);
                queue.running.insert(number, need);
            }
            let _ = call.send(verdict);
        }
    }
}

/// A place in line, and then the room itself. Dropping it gives up either.
pub struct Reservation {
    queue: Arc<Scheduler>,
    tenant: String,
    number: u64,
    called: oneshot::Receiver<Result<(), NeverFits>>,
}

impl Reservation {
    pub fn must_wait(&self) -> bool {
        self.called.is_empty()
    }

    pub fn mark_long_lived(&self, allocated_disk_mib: u64) {
        let inner = &mut *lock(&self.queue.0);
        inner.tenants.entry(self.tenant.clone()).or_default().lasting.insert(self.number, allocated_disk_mib);
        inner.call_next();
    }

    pub fn allocated_disk_mib(&self) -> u64 {
        let inner = lock(&self.queue.0);
        inner
            .tenants
            .get(&self.tenant)
            .and_then(|queue| queue.lasting.get(&self.number))
            .copied()
            .unwrap_or(0)
    }

    fn join_line(&self) {
        let inner = &mut *lock(&self.queue.0);
        if let Some(queue) = inner.tenants.get_mut(&self.tenant)
            && let Some(place) = queue.aside.remove(&self.number)
        {
            queue.waiting.insert(self.number, place);
            inner.call_next();
        }
    }

    pub async fn until_granted(&mut self) -> Result<(), NeverFits> {
        self.join_line();
        (&mut self.called).await.unwrap_or(Err(NeverFits::Host))
    }

    /// For once its guest has stopped. It keeps only the host's memory and disk, which the sandbox still has.
    pub fn wind_down(&self) {
        let inner = &mut *lock(&self.queue.0);
        if let Some(queue) = inner.tenants.get_mut(&self.tenant)
            && let Some(room) = queue.running.remove(&self.number)
        {
            let kept = Resources { tasks: 0, cpus: 0, ..room };
            (queue.held, inner.held) = (queue.held.minus(room), inner.held.minus(room).plus(kept));
            queue.clearing.insert(self.number, kept);
            self.queue.1.notify_one();
            inner.call_next();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let inner = &mut *lock(&self.queue.0);
        if let Some(queue) = inner.tenants.get_mut(&self.tenant) {
            queue.waiting.remove(&self.number);
            queue.aside.remove(&self.number);
            queue.lasting.remove(&self.number);
            let [running, clearing] = [&mut queue.running, &mut queue.clearing]
                .map(|rooms| rooms.remove(&self.number).unwrap_or_default());
            (queue.held, inner.held) = (queue.held.minus(running), inner.held.minus(running).minus(clearing));
        }
        self.queue.1.notify_one();
        inner.call_next();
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
    fn a_tenants_tasks_start_in_order_as_room_comes_free() {
        let queue = queue(8, 1000);
        let [first, large, small, last] =
            [600, 900, 100, 100].map(|memory_mib| queue.enter("a", Size { memory_mib, ..SMALL }));
        assert_eq!([&first, &large, &small].map(Reservation::must_wait), [false, true, true]);
        drop(first);
        assert_eq!([&large, &small, &last].map(Reservation::must_wait), [false, false, true]);
    }

    #[tokio::test]
    async fn a_task_that_stands_aside_is_queued_and_holds_nobody_up() {
        let queue = queue(1, 1000);
        let (mut aside, later) = (queue.enter_blocked("a", SMALL), queue.enter("a", SMALL));
        assert_eq!((aside.must_wait(), later.must_wait(), queue.waiting("a")), (true, false, (1, 1)));
        drop(later);
        assert_eq!((aside.until_granted().await, queue.waiting("a")), (Ok(()), (0, 0)));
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
            let tickets = ["a", "a", "b"].map(|tenant| queue.enter(tenant, SMALL));
            assert_eq!(tickets.each_ref().map(Reservation::must_wait), [false, true, false]);
            queue.set_quotas("a", &Quotas::default());
            assert!(!tickets[1].must_wait());
        }
    }

    #[tokio::test]
    async fn sparse_disks_count_in_full_and_what_can_never_fit_does_not_wait() {
        let queue = queue(8, 25);
        let tickets = [(); 3].map(|()| queue.enter("a", SMALL));
        assert_eq!(tickets.each_ref().map(Reservation::must_wait), [false, false, true]);
        drop(tickets);
        let [too_full, other] =
            [("b", 26), ("c", 10)].map(|(tenant, disk_mib)| queue.enter(tenant, Size { disk_mib, ..SMALL }));
        assert_eq!([&too_full, &other].map(Reservation::must_wait), [true, false]);
        drop((too_full, other));
        assert_eq!(queue.enter("a", Size { cpus: 9, ..SMALL }).until_granted().await, Err(NeverFits::Host));
        queue.set_quotas("a", &Quotas { memory_mib: Some(99), ..Quotas::default() });
        assert_eq!(queue.enter("a", SMALL).until_granted().await, Err(NeverFits::Quota));
        assert_eq!(lock(&queue.0).held, Resources::default());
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
        assert_eq!(lock(&queue.0).held, Resources::default());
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
