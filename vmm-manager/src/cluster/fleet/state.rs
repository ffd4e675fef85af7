//! What the fleet's implementations of the cluster's interface share.

use std::sync::{Arc, Mutex};

use embercell_policy::config::Current;
use embercell_runtime::pool::Pools;
use embercell_store::Store;
use tokio::sync::{Notify, broadcast};
use uuid::Uuid;

use super::joining::FleetNode;
use crate::cluster::blobs::Blobs;
use crate::scheduler::Scheduler;
use crate::shutdown::Shutdown;

pub struct Fleet {
    pub node: FleetNode,
    pub config: Current,
    pub store: Store,
    pub scheduler: Arc<Scheduler>,
    pub pools: Arc<Pools>,
    pub blobs: Arc<Blobs>,
    pub shutdown: Shutdown,
    pub notices: Notices,
    /// Held from a look at the free resources until they are reserved.
    pub reserving: Mutex<()>,
}

pub struct Notices {
    /// Some tenant holds less than it did. It wakes all who wait for quota.
    pub quota: Notify,
    /// The queue may have a task to claim.
    pub claim: Notify,
    /// This node may have a task that it is not yet running, or one to cancel.
    pub review: Notify,
    /// A task that this node had queued has a node now.
    pub claimed: broadcast::Sender<Uuid>,
}

impl Default for Notices {
    fn default() -> Self {
        Self {
            quota: Notify::new(),
            claim: Notify::new(),
            review: Notify::new(),
            claimed: broadcast::Sender::new(1024),
        }
    }
}
