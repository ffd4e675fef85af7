//! What the admin routes act on.

use std::sync::Arc;

use embercell_policy::Caller;
use embercell_policy::config::Config;
use embercell_store::Store;
use embercell_types::image::Pruned;
use embercell_vmm_manager::accounts::Accounts;
use embercell_vmm_manager::egress::check::{self, CheckRequest, Explanation};
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::library::{ImageScope, ImageService};
use embercell_vmm_manager::nodes::Nodes;
use embercell_vmm_manager::secrets::Secrets;
use embercell_vmm_manager::task::Service;

#[derive(Clone)]
pub enum Admin {
    Server(Arc<Service>),
    /// The database alone, with no pools or running tasks to tell of a change.
    Host {
        store: Store,
        config: Arc<Config>,
    },
}

impl Admin {
    pub fn accounts(&self) -> Accounts<'_> {
        match self {
            Self::Server(service) => service.accounts(),
            Self::Host { store, .. } => Accounts(store),
        }
    }

    pub fn nodes(&self) -> Nodes<'_> {
        match self {
            Self::Server(service) => service.nodes(),
            Self::Host { store, .. } => Nodes(store),
        }
    }

    pub fn secrets(&self) -> Secrets<'_> {
        match self {
            Self::Server(service) => service.secrets(),
            Self::Host { store, config } => Secrets::new(store, config),
        }
    }

    /// On the host it is opened only here, so that a bad signature key stops no other command.
    pub fn library(&self) -> Result<Arc<ImageService>, Error> {
        match self {
            Self::Server(service) => Ok(service.library()),
            Self::Host { store, config } => {
                Ok(ImageService::open(config, store.clone(), &config.state_dir)?.into())
            }
        }
    }

    /// Applies a change to open requests and running tasks. A server finds the host's changes by polling.
    pub async fn notice_access_changes(&self) -> Result<(), Error> {
        match self {
            Self::Server(service) => service.notice_access_changes().await,
            Self::Host { .. } => Ok(()),
        }
    }

    pub async fn remove_image(&self, caller: &Caller, scope: &ImageScope, name: &str) -> Result<(), Error> {
        if let Self::Server(service) = self {
            return service.remove_image(caller, scope, name).await;
        }
        let library = self.library()?;
        let removed = library.remove(caller, scope, name).await?;
        library.finish_pruning(caller, vec![removed]).await.map(drop)
    }

    pub async fn prune_images(&self, caller: &Caller, scope: &ImageScope) -> Result<Pruned, Error> {
        if let Self::Server(service) = self {
            return service.prune_images(caller, scope).await;
        }
        let library = self.library()?;
        library.finish_pruning(caller, library.forget_pulled(caller, scope).await?).await
    }

    pub async fn check_egress(&self, caller: &Caller, request: CheckRequest) -> Result<Explanation, Error> {
        match self {
            Self::Server(service) => service.check_egress(caller, request).await,
            Self::Host { config, .. } => {
                let tenant = request.tenant.as_deref().unwrap_or(&caller.key.tenant);
                let settings = self.accounts().settings(caller, tenant).await?;
                Ok(check::explain(request, Some(&settings), config, true).await?)
            }
        }
    }
}
