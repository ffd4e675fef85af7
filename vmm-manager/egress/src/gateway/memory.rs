//! Divides the gateway's memory among tenants and sandboxes, so that none can push the gateway over its
//! limit.
//!
//! A tenant may hold three times what is still free, and a sandbox as much as its tenant may still take. So
//! one tenant alone can use three quarters, and some is always left for the next.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Memory kept outside the budget, for the program itself and for each sandbox's rules and ledger.
pub(super) const OVERHEAD_BYTES: u64 = 64 << 20;

pub struct Budget {
    capacity: u64,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    by_all: u64,
    by_tenant: BTreeMap<String, u64>,
    by_sandbox: BTreeMap<u64, u64>,
    last_sandbox: u64,
}

/// One sandbox's handle for reserving memory from the budget.
pub struct Share {
    budget: Arc<Budget>,
    tenant: String,
    sandbox: u64,
}

/// One connection's memory, which returns to the budget when this is dropped.
pub struct Reservation {
    share: Arc<Share>,
    bytes: u64,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// The connection cannot continue without the memory.
    Needed,
    /// The memory only makes the connection faster, so it is granted only while plenty is left for new
    /// connections.
    Speed,
}

impl Budget {
    pub fn within(limit_bytes: u64) -> Self {
        Self { capacity: limit_bytes.saturating_sub(OVERHEAD_BYTES), held: Mutex::default() }
    }

    pub fn share_for(self: &Arc<Self>, tenant: &str) -> Arc<Share> {
        let mut held = self.held();
        held.last_sandbox += 1;
        Arc::new(Share { budget: Arc::clone(self), tenant: tenant.into(), sandbox: held.last_sandbox })
    }

    #[cfg(test)]
    pub fn held_bytes(&self) -> u64 {
        self.held().by_all
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Share {
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        let mut reservation = Reservation { share: Arc::clone(self), bytes: 0 };
        reservation.add(bytes, Purpose::Needed).then_some(reservation)
    }

    fn allows(&self, held: &Held, bytes: u64, purpose: Purpose) -> bool {
        let by_tenant = held.by_tenant.get(&self.tenant).unwrap_or(&0) + bytes;
        let by_sandbox = held.by_sandbox.get(&self.sandbox).unwrap_or(&0) + bytes;
        let weight = if let Purpose::Speed = purpose { 3 } else { 1 };
        weight * (by_tenant + by_sandbox) <= 3 * self.budget.capacity.saturating_sub(held.by_all + bytes)
    }

    fn count(&self, held: &mut Held, bytes: u64) {
        held.by_all += bytes;
        *held.by_tenant.entry(self.tenant.clone()).or_default() += bytes;
        *held.by_sandbox.entry(self.sandbox).or_default() += bytes;
    }
}

impl Reservation {
    /// Reserves `bytes` more. Returns false, and changes nothing, if that would exceed the sandbox's share.
    pub fn add(&mut self, bytes: u64, purpose: Purpose) -> bool {
        let mut held = self.share.budget.held();
        let is_allowed = self.share.allows(&held, bytes, purpose);
        if is_allowed {
            self.share.count(&mut held, bytes);
            self.bytes += bytes;
        }
        is_allowed
    }

    pub fn could_add(&self, bytes: u64, purpose: Purpose) -> bool {
        self.share.allows(&self.share.budget.held(), bytes, purpose)
    }

    /// Counts memory that the kernel has already allocated, even if it exceeds the share.
    pub fn add_taken(&mut self, bytes: u64) {
        self.share.count(&mut self.share.budget.held(), bytes);
        self.bytes += bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        fn subtract<Key: Ord>(held: &mut BTreeMap<Key, u64>, key: Key, bytes: u64) {
            if let Some(left @ 1..) = held.remove(&key).map(|before| before - bytes) {
                held.insert(key, left);
            }
        }
        let mut held = self.share.budget.held();
        held.by_all -= self.bytes;
        subtract(&mut held.by_tenant, self.share.tenant.clone(), self.bytes);
        subtract(&mut held.by_sandbox, self.share.sandbox, self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_sandbox_and_no_tenant_takes_all_and_what_is_dropped_comes_back() {
        let budget = Arc::new(Budget::within(OVERHEAD_BYTES + 1000));
        let fill = |tenant| {
            let share = budget.share_for(tenant);
            Vec::from_iter(std::iter::from_fn(|| share.reserve(1)))
        };
        let greedy: Vec<_> = (0..50).map(|_| fill("greedy")).collect();
        assert_eq!([greedy[0].len(), greedy[1].len()], [600, 120]);
        assert!(greedy.iter().flatten().count() <= 750);
        assert!(fill("other").len() >= 150);
        drop(greedy);
        assert_eq!(fill("greedy").len(), 600);

        let mut fast = budget.share_for("greedy").reserve(1).unwrap();
        assert!(!fast.add(400, Purpose::Speed) && fast.add(400, Purpose::Needed));
    }
}
