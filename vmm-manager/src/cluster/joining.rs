//! Chooses the cluster's implementation, by the kind of store that the config names.

use std::path::Path;
use std::sync::Arc;

use embercell_policy::config::{Config, Current};
use embercell_runtime::pool::Pools;
use embercell_store::Store;
use embercell_store::bucket::Bucket;

use super::blobs::Blobs;
use super::fleet::{Fleet, FleetNode};
use super::imports::{ImportRecords, InMemory, InStore};
use super::interface::Cluster;
use super::local::Local;
use crate::error::StartError;
use crate::folders::Folders;
use crate::receipt::Signer;
use crate::scheduler::Scheduler;
use crate::shutdown::Shutdown;

/// A node must hold its lease before it looks at what an earlier daemon left, and so before it has pools.
pub struct Joined {
    pub signer: Signer,
    pub blobs: Arc<Blobs>,
    pub import_records: Box<dyn ImportRecords>,
    node: Option<FleetNode>,
}

/// The parts of this host that a cluster places work on.
pub struct Host {
    pub config: Current,
    pub store: Store,
    pub scheduler: Arc<Scheduler>,
    pub pools: Arc<Pools>,
    pub shutdown: Shutdown,
}

impl Joined {
    pub async fn join(
        config: &Config,
        store: &Store,
        folders: &Folders,
        receipt_key_file: &Path,
        shutdown: &Shutdown,
    ) -> Result<Self, StartError> {
        let url = config.object_store_url.as_ref().filter(|_| store.is_shared());
        if url.is_none() && !receipt_key_file.exists() && !store.tasks().oldest_finished(1).await?.is_empty()
        {
            let file = receipt_key_file.display();
            tracing::warn!(%file, "the key that signed the stored receipts is missing, so a new one is made");
        }
        let signer = Signer::open(receipt_key_file)?;
        let Some(url) = url else {
            let blobs = Blobs::new(store.clone(), folders.clone(), None);
            return Ok(Self { signer, blobs, import_records: Box::<InMemory>::default(), node: None });
        };
        let node = FleetNode::join(config, url, store, &signer.public_key(), &shutdown.lease_lost).await?;
        let blobs =
            Blobs::new(store.clone(), folders.clone(), Some(Bucket::open(url, config.fleet.lease())?));
        Ok(Self { signer, blobs, import_records: Box::new(InStore(store.clone())), node: Some(node) })
    }

    /// Call it only once: it moves the membership into the result.
    pub fn cluster(&mut self, Host { config, store, scheduler, pools, shutdown }: Host) -> Arc<dyn Cluster> {
        match self.node.take() {
            None => Arc::new(Local::new(config, store, scheduler, self.signer.public_key())),
            Some(node) => {
                let blobs = Arc::clone(&self.blobs);
                Arc::new(Fleet {
                    node,
                    config,
                    store,
                    scheduler,
                    pools,
                    blobs,
                    shutdown,
                    notices: Default::default(),
                    reserving: Default::default(),
                })
            }
        }
    }
}
