//! All of a host's images: the operator's catalog, and what each tenant has brought.
//!
//! It needs only the store, so it works on the host with no server.

mod assembly;
mod names;
mod pruning;

use std::io;
use std::path::Path;
use std::sync::Arc;

use embercell_egress::gateway::Outside;
use embercell_images::Depot;
use embercell_images::error::Doing;
use embercell_images::signature::PublicKey;
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

pub use self::assembly::{Assembled, Material};
pub use self::names::{Choice, Puller, Shelf};
use crate::catalog::Catalog;
use crate::config::{Config, Registries};
use crate::store::Store;

pub struct Library {
    config: Config,
    store: Store,
    pub(crate) catalog: Catalog,
    /// The tenants'. They share it, and each can reach only what it has a name for.
    pub(crate) depot: Depot,
    keys: Vec<PublicKey>,
    outside: OnceCell<Arc<Outside>>,
    threads: TaskTracker,
}

impl Library {
    /// `records` is the folder that has `store`.
    pub fn open(config: &Config, store: Store, records: &Path) -> io::Result<Self> {
        let read_key =
            |path: &Path| PublicKey::from_pem(&std::fs::read_to_string(path)?).map_err(io::Error::other);
        let files = config.registries.signature_key_files.iter();
        let keys =
            files.map(|path| read_key(path).at("use the signature key", path)).collect::<io::Result<_>>()?;
        Ok(Self {
            config: config.clone(),
            store,
            catalog: Catalog::new(&config.assets_dir),
            depot: Depot::new(records.join("images")),
            keys,
            outside: OnceCell::new(),
            threads: TaskTracker::new(),
        })
    }

    pub fn registries(&self) -> &Registries {
        &self.config.registries
    }

    /// Returns once the imports that were given up have cleared up after themselves.
    pub async fn close(&self) {
        self.threads.close();
        self.threads.wait().await;
    }
}
