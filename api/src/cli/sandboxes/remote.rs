//! One sandbox on the server.

use anyhow::{Result, bail};
use embercell_vmm_manager::lasting::{CommandRecord, SandboxRecord, SandboxState};
use embercell_vmm_manager::util::printable;
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::client::Client;

pub struct Remote<'a> {
    pub client: &'a Client,
    pub id: String,
}

impl<'a> Remote<'a> {
    pub fn new(client: &'a Client, id: Uuid) -> Self {
        Self { client, id: id.to_string() }
    }

    pub fn request(&self, method: Method, rest: &[&str]) -> RequestBuilder {
        self.client.request(method, &[&["sandboxes", &self.id][..], rest].concat())
    }

    pub async fn get<T: DeserializeOwned>(&self, rest: &[&str], query: &[(&str, &str)]) -> Result<T> {
        Ok(self
            .client
            .send_through_outage(|| self.request(Method::GET, rest).query(query))
            .await?
            .json()
            .await?)
    }

    /// Saving a large sandbox takes as long as it takes.
    pub async fn post<T: DeserializeOwned>(&self, rest: &[&str], body: &impl Serialize) -> Result<T> {
        Ok(self.client.send_unhurried(self.request(Method::POST, rest).json(body)).await?.json().await?)
    }

    pub async fn command(&self, command: &str, wait_seconds: &str) -> Result<CommandRecord> {
        self.get(&["commands", command], &[("wait", wait_seconds)]).await
    }
}

/// Waits for as long as it is queued.
pub async fn until_running(client: &Client, mut sandbox: SandboxRecord) -> Result<SandboxRecord> {
    if sandbox.state == SandboxState::Queued {
        let why = if sandbox.importing.is_some() { "its image" } else { "room" };
        eprintln!("embercell: sandbox {} waits for {why}", sandbox.id);
    }
    while sandbox.state == SandboxState::Queued {
        sandbox = Remote::new(client, sandbox.id).get(&[], &[("wait", "60")]).await?;
    }
    match &sandbox.error {
        Some(error) => bail!("sandbox {}: {}", sandbox.id, printable(&error.message, 2000)),
        None if sandbox.started_at.is_none() => {
            bail!("sandbox {} is {}, and never ran", sandbox.id, sandbox.state)
        }
        None => Ok(sandbox),
    }
}
