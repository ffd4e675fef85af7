//! Where `keys`, `tenants`, `secrets`, `egress`, `audit`, `nodes` and `images` take effect: on a server, or straight in this host's database.

use anyhow::Result;
use embercell_client::{Client, Problem};
use embercell_policy::Caller;
use embercell_policy::config::Config;
use embercell_store::Store;
use embercell_types::tenancy::{Key, KeyRequest, NewKey, Tenant, TenantRequest};
use embercell_vmm_manager::accounts::Accounts;
use reqwest::Method;
use uuid::Uuid;

use super::options::{ConfigFile, Server};
use super::pages::{PAGE, all_pages, list};

#[derive(clap::Args)]
#[command(
    after_help = "With --config, or with no EMBERCELL_KEY, this works on the host's database and needs no server."
)]
pub struct Place {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    server: Server,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

pub enum Admin {
    Host(Store, Box<Config>),
    Server(Client),
}

impl Place {
    /// A flag counts before a variable. A server that is named is never swapped for a new, empty database.
    fn is_remote(&self) -> Result<bool> {
        Ok(match (self.config.flag.is_some(), self.server.flag.is_some()) {
            (true, true) => anyhow::bail!("--config works on this host and --url on a server; give only one"),
            (false, false) if self.config.named().is_none() => {
                let has_none =
                    |config: Config| config.database_url.is_none() && !Store::exists(&config.state_dir);
                Server::key().is_some() || (self.server.named().is_some() && has_none(self.config.load()?))
            }
            (_, has_url) => has_url,
        })
    }

    /// Absent if it is a server that is meant.
    pub fn host_config(&self) -> Result<Option<Config>> {
        (!self.is_remote()?).then(|| self.config.load()).transpose()
    }

    pub async fn with<T>(&self, work: impl AsyncFnOnce(&Admin) -> Result<T>) -> Result<T> {
        let Some(config) = self.host_config()? else {
            let outcome = work(&Admin::Server(self.server.client()?)).await;
            return outcome.map_err(|error| match Problem::is(&error, "role_too_low") {
                true => anyhow::anyhow!("{error:#}; on the host, unset EMBERCELL_KEY or pass --config"),
                false => error,
            });
        };
        let store = Store::named_by(&config).await?;
        let outcome = work(&Admin::Host(store.clone(), Box::new(config))).await;
        store.close().await;
        outcome
    }
}

const NO_BODY: Option<&()> = None;

impl Admin {
    pub async fn create_key(&self, request: KeyRequest) -> Result<NewKey> {
        match self {
            Self::Host(store, _) => Ok(Accounts(store).create_key(&Caller::host(), request).await?),
            Self::Server(client) => client.call(Method::POST, &["keys"], Some(&request)).await,
        }
    }

    pub async fn keys(&self, tenant: Option<&str>) -> Result<Vec<Key>> {
        match self {
            Self::Host(store, _) => {
                let page = async |cursor: Option<String>| {
                    let cursor = cursor.map(|cursor| cursor.parse()).transpose()?;
                    Ok(Accounts(store).keys(&Caller::host(), tenant, cursor, PAGE).await?)
                };
                all_pages(usize::MAX, page).await
            }
            Self::Server(client) => {
                list(client, "keys", &Vec::from_iter(tenant.map(|name| ("tenant", name.into()))), usize::MAX)
                    .await
            }
        }
    }

    pub async fn revoke_key(&self, id: Uuid) -> Result<Key> {
        match self {
            Self::Host(store, _) => Ok(Accounts(store).revoke_key(&Caller::host(), id).await?),
            Self::Server(client) => client.call(Method::DELETE, &["keys", &id.to_string()], NO_BODY).await,
        }
    }

    pub async fn create_tenant(&self, request: TenantRequest) -> Result<Tenant> {
        match self {
            Self::Host(store, _) => Ok(Accounts(store).create_tenant(&Caller::host(), request).await?),
            Self::Server(client) => client.call(Method::POST, &["tenants"], Some(&request)).await,
        }
    }

    pub async fn update_tenant(&self, name: &str, patch: serde_json::Value) -> Result<Tenant> {
        match self {
            Self::Host(store, _) => Ok(Accounts(store).update_tenant(&Caller::host(), name, patch).await?),
            Self::Server(client) => client.call(Method::PATCH, &["tenants", name], Some(&patch)).await,
        }
    }

    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        match self {
            Self::Host(store, _) => Ok(Accounts(store).delete_tenant(&Caller::host(), name).await?),
            Self::Server(client) => {
                client.send(client.request(Method::DELETE, &["tenants", name])).await.map(drop)
            }
        }
    }

    pub async fn tenant(&self, name: &str) -> Result<Tenant> {
        match self {
            Self::Host(store, _) => Ok(Accounts(store).tenant(&Caller::host(), name).await?),
            Self::Server(client) => client.call(Method::GET, &["tenants", name], NO_BODY).await,
        }
    }

    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        match self {
            Self::Host(store, _) => {
                let page = async |cursor: Option<String>| {
                    Ok(Accounts(store).tenants(&Caller::host(), cursor.as_deref(), PAGE).await?)
                };
                all_pages(usize::MAX, page).await
            }
            Self::Server(client) => list(client, "tenants", &[], usize::MAX).await,
        }
    }
}
