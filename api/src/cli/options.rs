//! Flags that several commands share.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use embercell_vmm_manager::config::{self, Config};
use reqwest::Url;

use crate::client::Client;

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The host's config file [default: /etc/embercell/embercell.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "EMBERCELL_CONFIG", global = true)]
    config: Option<PathBuf>,
}

impl ConfigFile {
    pub fn is_named(&self) -> bool {
        self.config.is_some()
    }

    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(config::DEFAULT_PATH))
    }

    pub fn load(&self) -> Result<Config> {
        Ok(Config::load(self.config.as_deref())?)
    }
}

/// The key has no flag, because other users can read a command line.
#[derive(clap::Args)]
pub struct Server {
    /// The server. The key is read from EMBERCELL_KEY
    #[arg(long, env = "EMBERCELL_URL", default_value = "http://127.0.0.1:7070", global = true)]
    url: Url,
}

impl Server {
    pub fn key() -> Option<String> {
        std::env::var("EMBERCELL_KEY").ok().filter(|key| !key.is_empty())
    }

    pub fn client(&self) -> Result<Client> {
        let advice = "set EMBERCELL_KEY; on the host, `embercell keys create --tenant NAME` makes a key";
        Client::new(self.url.clone(), &Self::key().context(advice)?)
    }
}

pub fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}
