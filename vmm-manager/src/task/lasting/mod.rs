//! Long-lived sandboxes. They share admission, the queue, the pools, egress and adoption with tasks.

mod access;
mod command;
mod commands;
mod creation;
mod files;
mod followers;
mod grants;
mod heirs;
mod hold;
mod homes;
mod keeper;
mod output;
mod pending_audit;
mod saving;
mod snapshots;
mod starting;
mod supervision;
mod tenure;
mod used_keys;
mod visit;
mod warrant;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use uuid::Uuid;

pub use self::access::SandboxView;
pub use self::commands::CommandName;
#[cfg(test)]
pub use self::creation::queued_record;
pub use self::files::{Files, Watch};
pub use self::followers::Follower;
pub use self::grants::{Bearer, Reach};
pub(crate) use self::homes::Homes;
pub use self::output::CommandView;
use self::pending_audit::PendingAudit;
use self::tenure::Tenure;
pub use self::visit::Visit;
use self::warrant::Warrant;
use crate::error::Error;
use crate::lasting::SandboxState;
use crate::runtime::Trace;
use crate::store::Store;
use crate::util::lock;

/// The service's part for them.
pub struct Lasting {
    pub homes: Homes,
    /// Those that have not ended.
    tenures: Mutex<BTreeMap<Uuid, Arc<Tenure>>>,
    /// Of those that an earlier daemon left running, until they are taken over.
    warrants: Mutex<BTreeMap<Uuid, Warrant>>,
    pending_audit: PendingAudit,
}

impl Lasting {
    pub async fn open(state_dir: &Path, records: &Path, store: &Store) -> Result<Self, Error> {
        let warrants = Mutex::new(Warrant::find_all(state_dir, &store.unfinished_sandboxes().await?)?);
        let pending_audit = PendingAudit::open(records, store).await?;
        Ok(Self { homes: Homes::open(records)?, tenures: Mutex::default(), warrants, pending_audit })
    }

    /// Those that an earlier daemon left running.
    pub fn machines(&self) -> Vec<Trace> {
        lock(&self.warrants).values().map(|warrant| warrant.machine.clone()).collect()
    }

    /// What the requests of a tenant's sandboxes take on disk until they start.
    pub fn queued_input_bytes(&self, tenant: &str) -> u64 {
        let is_waiting = |tenure: &&Arc<Tenure>| {
            let record = tenure.record.borrow();
            record.tenant == tenant && record.state == SandboxState::Queued && record.saved.is_none()
        };
        lock(&self.tenures)
            .values()
            .filter(is_waiting)
            .map(|tenure| tenure.charter().plan.input_bytes())
            .sum()
    }

    pub fn keeps(&self, id: Uuid) -> bool {
        lock(&self.tenures).contains_key(&id)
    }

    pub fn census(&self) -> [(SandboxState, u64); 3] {
        let states = Vec::from_iter(lock(&self.tenures).values().map(|tenure| tenure.record.borrow().state));
        [SandboxState::Queued, SandboxState::Running, SandboxState::Paused]
            .map(|state| (state, states.iter().filter(|found| **found == state).count() as u64))
    }

    pub fn clear(&self) {
        lock(&self.tenures).clear();
    }
}
