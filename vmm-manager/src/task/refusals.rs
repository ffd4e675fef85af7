//! Puts refusals in the audit log. They cost a caller nothing, so only so many are written, and the rest counted.

use std::collections::BTreeMap;
use std::sync::Mutex;

use embercell_store::audit::{Actor, Event};
use embercell_sys::threads::lock;

use super::Service;

/// For each tenant; and as many for operators, and for callers with no key.
const WRITTEN_PER_MINUTE: u64 = 100;

/// How many there were this minute, by tenant and by whether they had a key.
#[derive(Default)]
pub struct Refusals(Mutex<BTreeMap<(Option<String>, bool), u64>>);

impl Service {
    pub async fn note_refusal(&self, event: Event) {
        let has_key = !matches!(event.actor, Actor::Anonymous);
        let count = {
            let mut counts = lock(&self.refusals.0);
            *counts.entry((event.tenant.clone(), has_key)).and_modify(|count| *count += 1).or_insert(1)
        };
        if count <= WRITTEN_PER_MINUTE {
            self.note(event).await;
        }
    }

    /// Ends the minute.
    pub(super) async fn note_skipped_refusals(&self) {
        let counts = std::mem::take(&mut *lock(&self.refusals.0));
        for ((tenant, _), count) in counts.into_iter().filter(|(_, count)| *count > WRITTEN_PER_MINUTE) {
            self.note(Event::refusals_skipped(tenant.as_deref(), count - WRITTEN_PER_MINUTE)).await;
        }
    }

    /// A refusal stands whether or not it can be written.
    async fn note(&self, event: Event) {
        if let Err(error) = self.store.audit().add(event).await {
            tracing::warn!(%error, "cannot put a refusal in the audit log");
        }
    }
}
