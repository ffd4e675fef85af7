//! What the admin routes act on.

use std::sync::Arc;

use embercell_policy::Caller;
use embercell_policy::config::Config;
use embercell_store::Store;
use embercell_types::image::Pruned;
use embercell_vmm_manager::cluster::Nodes;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::images::{ImageScope, ImageService, Pruner};
use embercell_vmm_manager::tenants::egress_check::{self, CheckRequest, Explanation};
use embercell_vmm_manager::tenants::{Accounts, Secrets};

#[derive(Clone)]
pub enum Admin {
    Server(Arc<Daemon>),
    /// The database alone, with no pools or running tasks to tell of a change.
    Host {
        store: Store,
        config: Arc<Config>,
    },
}

impl Admin {
    pub fn accounts(&self) -> Accounts<'_> {
        match self {
            Self::Server(daemon) => daemon.tenants.accounts(),
            Self::Host { store, .. } => Accounts(store),
        }
    }

    pub fn nodes(&self) -> Nodes<'_> {
        match self {
            Self::Server(daemon) => daemon.nodes(),
            Self::Host { store, .. } => Nodes(store),
        }
    }

    pub fn secrets(&self) -> Secrets<'_> {
        match self {
            Self::Server(daemon) => daemon.tenants.secrets(),
            Self::Host { store, config } => Secrets::new(store, config),
        }
    }

    /// On the host it is opened only here, so that a bad signature key stops no other command.
    pub fn images(&self) -> Result<Arc<ImageService>, Error> {
        match self {
            Self::Server(daemon) => Ok(daemon.images.current()),
            Self::Host { store, config } => {
                Ok(ImageService::open(config, store.clone(), &config.state_dir)?.into())
            }
        }
    }

    /// Applies a change to open requests and running tasks. A server finds the host's changes by polling.
    pub async fn notice_access_changes(&self) -> Result<(), Error> {
        match self {
            Self::Server(daemon) => daemon.quotas.notice_changes().await,
            Self::Host { .. } => Ok(()),
        }
    }

    pub async fn remove_image(&self, caller: &Caller, scope: &ImageScope, name: &str) -> Result<(), Error> {
        if let Self::Server(daemon) = self {
            return daemon.images.remove(caller, scope, name).await;
        }
        let images = self.images()?;
        let removed = images.remove(caller, scope, name).await?;
        Pruner(&images).finish_pruning(caller, vec![removed]).await.map(drop)
    }

    pub async fn prune_images(&self, caller: &Caller, scope: &ImageScope) -> Result<Pruned, Error> {
        if let Self::Server(daemon) = self {
            return daemon.images.prune(caller, scope).await;
        }
        let images = self.images()?;
        Pruner(&images).finish_pruning(caller, Pruner(&images).forget_pulled(caller, scope).await?).await
    }

    pub async fn check_egress(&self, caller: &Caller, request: CheckRequest) -> Result<Explanation, Error> {
        let config = match self {
            Self::Server(daemon) => daemon.config(),
            Self::Host { config, .. } => Arc::clone(config),
        };
        egress_check::explain_to(caller, request, self.accounts(), &config).await
    }
}
