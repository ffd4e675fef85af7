//! Puts refusals in the audit log. They cost a caller nothing, so only so many are written, and the rest counted.

use std::collections::BTreeMap;
use std::sync::Mutex;

use embercell_store::Store;
use embercell_store::audit::{Actor, Event};
use embercell_sys::threads::lock;

/// For each tenant; and as many for operators, and for callers with no key.
const WRITTEN_PER_MINUTE: u64 = 100;

pub struct Refusals {
    store: Store,
    /// How many there were this minute, by tenant and by whether they had a key.
    counts: Mutex<BTreeMap<(Option<String>, bool), u64>>,
}

impl Refusals {
    pub(crate) fn new(store: Store) -> Self {
        Self { store, counts: Mutex::default() }
    }

    pub async fn note(&self, event: Event) {
        let group = (event.tenant.clone(), !matches!(event.actor, Actor::Anonymous));
        let count = *lock(&self.counts).entry(group).and_modify(|count| *count += 1).or_insert(1);
        if count <= WRITTEN_PER_MINUTE {
            self.write(event).await;
        }
    }

    /// Writes how many were skipped, and begins a new minute.
    pub(crate) async fn end_minute(&self) {
        let counts = std::mem::take(&mut *lock(&self.counts));
        for ((tenant, _), count) in counts.into_iter().filter(|(_, count)| *count > WRITTEN_PER_MINUTE) {
            self.write(Event::refusals_skipped(tenant.as_deref(), count - WRITTEN_PER_MINUTE)).await;
        }
    }

    /// A refusal stands whether or not it can be written.
    async fn write(&self, event: Event) {
        if let Err(error) = self.store.audit().add(event).await {
            tracing::warn!(%error, "cannot put a refusal in the audit log");
        }
    }
}
