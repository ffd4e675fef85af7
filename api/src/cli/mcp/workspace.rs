//! The one sandbox that a client's calls share. It is made at the first call, and ends with the conversation.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use embercell_client::{ANSWER_DEADLINE, Client, Problem};
use embercell_types::sandbox::SandboxRequest;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use uuid::Uuid;

use crate::cli::sandboxes::{Environment, Remote, until_running};

pub struct Workspace {
    client: Client,
    environment: Environment,
    ttl_seconds: u32,
    /// A sandbox that the user named. This process neither extends nor ends it.
    existing: Option<Uuid>,
    own: watch::Sender<Option<Uuid>>,
    opening: Mutex<()>,
}

impl Workspace {
    pub fn new(client: Client, environment: Environment, ttl_seconds: u32, existing: Option<Uuid>) -> Self {
        Self {
            client,
            environment,
            ttl_seconds,
            existing,
            own: watch::Sender::new(None),
            opening: Mutex::default(),
        }
    }

    pub async fn open(&self) -> Result<Remote<'_>> {
        let at = |id| Remote::new(&self.client, id);
        // Held through the start, so that calls which come together wait for the same sandbox.
        let _opening = self.opening.lock().await;
        if let Some(id) = self.existing.or(*self.own.borrow()) {
            return Ok(at(id));
        }
        let lifetime = SandboxRequest { ttl_seconds: Some(self.ttl_seconds), ..SandboxRequest::default() };
        let sandbox = self.environment.create(&self.client, lifetime).await?;
        // Recorded before the wait, so that a sandbox which is still queued at exit is deleted too.
        self.own.send_replace(Some(sandbox.id));
        let started = until_running(&self.client, sandbox).await;
        started.map(|sandbox| at(sandbox.id)).inspect_err(|_| _ = self.own.send_replace(None))
    }

    /// A sandbox that has ended is replaced at the next call, and the model is told that its files are gone.
    pub async fn forget_if_ended<T>(&self, sandbox: &Remote<'_>, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if self.existing.is_none() && has_ended(sandbox, &error).await => {
                self.own.send_modify(|own| _ = own.take_if(|own| own.to_string() == sandbox.id));
                Err(error.context("the sandbox is gone, with its files; the next call gets a new one"))
            }
            outcome => outcome,
        }
    }

    /// A short life that is extended again and again ends by itself if this process is killed.
    pub async fn keep_alive(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(self.ttl_seconds.max(1).into()) / 4).await;
            let Some(id) = *self.own.borrow() else { continue };
            if let Err(error) = Remote::new(&self.client, id).post::<Value>(&["extend"], &json!({})).await {
                tracing::warn!(%error, "cannot extend the sandbox");
            }
        }
    }

    pub async fn reset(&self) -> Result<()> {
        ensure!(self.existing.is_none(), "this sandbox was named with --sandbox, so it cannot be reset");
        self.close().await
    }

    pub async fn close(&self) -> Result<()> {
        let Some(id) = self.own.send_replace(None) else { return Ok(()) };
        let request = || Remote::new(&self.client, id).request(Method::DELETE, &[]).timeout(ANSWER_DEADLINE);
        match self.client.send_through_outage(request).await {
            Err(error) if Problem::is(&error, "not_found") => Ok(()),
            outcome => outcome.map(drop).with_context(|| format!("sandbox {id} is left until it expires")),
        }
    }
}

async fn has_ended(sandbox: &Remote<'_>, error: &anyhow::Error) -> bool {
    // An unknown command and an unknown sandbox give the same error code.
    Problem::is(error, "sandbox_ended")
        || Problem::is(error, "not_found")
            && sandbox.get::<Value>(&[], &[]).await.is_err_and(|error| Problem::is(&error, "not_found"))
}
