//! Chooses where the admin commands take effect: on a server, or on this host's database.
//!
//! Either way a command makes the same HTTP calls. On the host, the admin routes answer them in-process.

use anyhow::Result;
use embercell_client::{Client, Problem};
use embercell_policy::config::Config;
use embercell_server::HostApi;
use embercell_store::Store;

use super::options::{ConfigFile, Server};

#[derive(clap::Args)]
#[command(
    after_help = "With --config, or with no EMBERCELL_KEY, this works on the host's database and needs no server."
)]
pub struct AdminFlags {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    server: Server,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl AdminFlags {
    /// A flag overrides a variable. If a server is named, a new and empty database is never used in its place.
    pub fn is_remote(&self) -> Result<bool> {
        Ok(match (self.config.flag.is_some(), self.server.flag.is_some()) {
            (true, true) => anyhow::bail!("--config works on this host and --url on a server; give only one"),
            (false, false) if self.config.named().is_none() => {
                Server::key().is_some()
                    || (self.server.named().is_some() && !Store::is_set_up(&self.config.load()?))
            }
            (_, has_url) => has_url,
        })
    }

    /// Returns the host's config, or nothing if the command is meant for a server.
    pub fn host_config(&self) -> Result<Option<Config>> {
        (!self.is_remote()?).then(|| self.config.load()).transpose()
    }

    /// Runs `work` with a client for the server or the host.
    pub async fn with<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let Some(config) = self.host_config()? else {
            let outcome = work(&self.server.client()?).await;
            return outcome.map_err(|error| match Problem::is(&error, "role_too_low") {
                true => anyhow::anyhow!("{error:#}; on the host, unset EMBERCELL_KEY or pass --config"),
                false => error,
            });
        };
        let store = Store::named_by(&config).await?;
        let api = HostApi::new(store.clone(), config);
        let client = Client::in_process(move |request| {
            let api = api.clone();
            async move { Ok(api.call::<reqwest::Body>(request.try_into()?).await?.into()) }
        })?;
        let outcome = work(&client).await;
        store.close().await;
        outcome
    }
}
