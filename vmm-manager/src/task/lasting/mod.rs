//! Long-lived sandboxes. They share admission, the queue, the pools, egress and adoption with tasks.

mod access;
mod command;
mod commands;
mod creation;
mod dirs;
mod files;
mod followers;
mod grants;
mod handle;
mod heirs;
mod hold;
mod keeper;
mod output;
mod pending_audit;
mod saving;
mod session;
mod snapshots;
mod starting;
mod supervision;
mod used_keys;
mod warrant;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use embercell_runtime::machines::MachineRecord;
use embercell_store::Store;
use embercell_sys::threads::lock;
use embercell_types::sandbox::SandboxState;
use uuid::Uuid;

use self::handle::SandboxHandle;
use self::pending_audit::PendingAudit;
use self::warrant::Warrant;
use crate::error::Error;

pub use self::access::SandboxView;
pub use self::commands::CommandName;
pub(crate) use self::dirs::SandboxDirs;
pub use self::files::{Files, Watch};
pub use self::followers::Follower;
pub use self::grants::{Bearer, Reach};
pub use self::output::CommandView;
pub use self::session::Session;

/// The service's part for them.
pub struct Lasting {
    pub dirs: SandboxDirs,
    /// Those that have not ended.
    handles: Mutex<BTreeMap<Uuid, Arc<SandboxHandle>>>,
    /// Of those that an earlier daemon left running, until they are taken over.
    warrants: Mutex<BTreeMap<Uuid, Warrant>>,
    pending_audit: PendingAudit,
}

impl Lasting {
    pub async fn open(state_dir: &Path, records: &Path, store: &Store) -> Result<Self, Error> {
        let warrants = Mutex::new(Warrant::find_all(state_dir, &store.sandboxes().unfinished().await?)?);
        let pending_audit = PendingAudit::open(records, store).await?;
        Ok(Self { dirs: SandboxDirs::open(records)?, handles: Mutex::default(), warrants, pending_audit })
    }

    /// Those that an earlier daemon left running.
    pub fn machines(&self) -> Vec<MachineRecord> {
        lock(&self.warrants).values().map(|warrant| warrant.machine.clone()).collect()
    }

    /// What the requests of a tenant's sandboxes take on disk until they start.
    pub fn queued_input_bytes(&self, tenant: &str) -> u64 {
        let is_waiting = |handle: &&Arc<SandboxHandle>| {
            let record = handle.record.borrow();
            record.tenant == tenant && record.state == SandboxState::Queued && record.saved.is_none()
        };
        lock(&self.handles).values().filter(is_waiting).map(|handle| handle.spec().plan.input_bytes()).sum()
    }

    pub fn keeps(&self, id: Uuid) -> bool {
        lock(&self.handles).contains_key(&id)
    }

    pub fn census(&self) -> [(SandboxState, u64); 3] {
        let states = Vec::from_iter(lock(&self.handles).values().map(|handle| handle.record.borrow().state));
        [SandboxState::Queued, SandboxState::Running, SandboxState::Paused]
            .map(|state| (state, states.iter().filter(|found| **found == state).count() as u64))
    }

    pub fn clear(&self) {
        lock(&self.handles).clear();
    }
}
