//! A host's images under one config. It needs only the store, so it also works on a host with no server.

use std::io;
use std::path::Path;
use std::sync::Arc;

use embercell_egress::gateway::Upstream;
use embercell_images::catalog::Catalog;
use embercell_images::signature::PublicKey;
use embercell_policy::config::{Config, Registries};
use embercell_store::Store;
use embercell_sys::error::IoContext;
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

use crate::cluster::SharedImages;

pub struct ImageService {
    pub(super) config: Config,
    pub(super) store: Store,
    /// Tenants share one store of images, and each can reach only those that it has a name for.
    pub(crate) shared: Arc<SharedImages>,
    pub(super) keys: Vec<PublicKey>,
    pub(super) outside: OnceCell<Arc<Upstream>>,
    pub(super) threads: TaskTracker,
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
    upstream(config).map(drop)
}

pub(super) fn upstream(Config { egress, .. }: &Config) -> io::Result<Upstream> {
    Upstream::open(&egress.resolvers, egress.proxy.clone(), egress.ca_file.as_deref())
}

impl ImageService {
    /// `records` is the folder that has `store`.
    pub fn open(config: &Config, store: Store, records: &Path) -> io::Result<Self> {
        let shared = Arc::new(SharedImages::open(config, store.clone(), records)?);
        Ok(Self {
            config: config.clone(),
            store,
            shared,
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
            shared: Arc::clone(&self.shared),
            keys: signature_keys(config)?,
            outside: OnceCell::new(),
            threads: self.threads.clone(),
        })
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        self.shared.catalog()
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
