//! All of a host's images: the operator's catalog, and what each tenant has brought.
//!
//! It needs only the store, so it works on the host with no server.

mod assembly;
mod names;
mod pruning;
mod sharing;

use std::io;
use std::path::Path;
use std::sync::Arc;

use embercell_egress::gateway::Outside;
use embercell_images::ImageStore;
use embercell_images::catalog::Catalog;
use embercell_images::signature::PublicKey;
use embercell_policy::config::{Config, Registries};
use embercell_store::Store;
use embercell_sys::error::Doing;
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

use self::sharing::Sharing;

pub use self::assembly::{Assembled, Material};
pub use self::names::{Choice, ImageScope, Puller};

pub struct ImageService {
    config: Config,
    store: Store,
    pub(crate) catalog: Catalog,
    /// The tenants'. They share it, and each can reach only what it has a name for.
    pub(crate) image_store: ImageStore,
    keys: Vec<PublicKey>,
    outside: OnceCell<Arc<Outside>>,
    threads: TaskTracker,
    /// Absent on a single host.
    sharing: Option<Arc<Sharing>>,
}

fn signature_keys(config: &Config) -> io::Result<Vec<PublicKey>> {
    let read = |path: &Path| PublicKey::from_pem(&std::fs::read_to_string(path)?).map_err(io::Error::other);
    config
        .registries
        .signature_key_files
        .iter()
        .map(|path| read(path).at("use the signature key", path))
        .collect()
}

/// Reads the keys and the roots that the config names for imports and for egress.
pub fn check_files(config: &Config) -> io::Result<()> {
    signature_keys(config)?;
    outside(config).map(drop)
}

fn outside(Config { egress, .. }: &Config) -> io::Result<Outside> {
    Outside::open(&egress.resolvers, egress.proxy.clone(), egress.ca_file.as_deref())
}

impl ImageService {
    /// `records` is the folder that has `store`.
    pub fn open(config: &Config, store: Store, records: &Path) -> io::Result<Self> {
        Ok(Self {
            config: config.clone(),
            sharing: if store.is_shared() { Sharing::of(config)? } else { None },
            store,
            catalog: Catalog::new(&config.assets_dir),
            image_store: ImageStore::new(records.join("images")),
            keys: signature_keys(config)?,
            outside: OnceCell::new(),
            threads: TaskTracker::new(),
        })
    }

    /// The same images, under the rules and keys of another config.
    pub(crate) fn under(&self, config: &Config) -> io::Result<Self> {
        Ok(Self {
            config: config.clone(),
            store: self.store.clone(),
            catalog: self.catalog.clone(),
            image_store: self.image_store.clone(),
            keys: signature_keys(config)?,
            outside: OnceCell::new(),
            threads: self.threads.clone(),
            sharing: self.sharing.clone(),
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
