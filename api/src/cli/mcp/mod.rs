//! `embercell mcp`: a Model Context Protocol server on standard input and output. `docs/mcp.md` describes it.

mod commands;
mod files;
mod tools;
mod workspace;

use std::sync::Arc;

use anyhow::{Context, Result};
use embercell_client::Client;
use rmcp::ServiceExt;
use uuid::Uuid;

use self::tools::Tools;
use self::workspace::Workspace;
use super::options::{ConfigFile, Server};
use super::sandboxes::Environment;
use crate::local;
use crate::signals::StopSignals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// Run on this host with no server; needs root
    #[arg(long, conflicts_with_all = ["url", "sandbox"])]
    local: bool,
    #[command(flatten)]
    config: ConfigFile,
    /// Work in this sandbox, and leave it running at the end
    #[arg(long, value_name = "ID", conflicts_with_all = CREATION_FLAGS)]
    sandbox: Option<Uuid>,
    #[command(flatten)]
    environment: Environment,
    /// How long the sandbox outlasts this command, should that be killed
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    ttl_seconds: u32,
}

/// The flags that apply only to a new sandbox.
const CREATION_FLAGS: [&str; 16] = [
    "image",
    "snapshot",
    "from_disk",
    "tier",
    "cpus",
    "memory_mib",
    "disk_mib",
    "env",
    "workdir",
    "user",
    "copy_in",
    "allow",
    "allow_internet",
    "secret",
    "label",
    "ttl_seconds",
];

pub async fn run(Args { server, local, config, sandbox, environment, ttl_seconds }: Args) -> Result<()> {
    let mut signals = StopSignals::catch()?;
    let work = async |client: &Client| {
        let workspace = Arc::new(Workspace::new(client.clone(), environment, ttl_seconds, sandbox));
        let outcome = tokio::select! {
            outcome = converse(Tools(Arc::clone(&workspace))) => outcome,
            never = workspace.keep_alive() => match never {},
            _ = signals.next() => Ok(()),
        };
        outcome.and(workspace.close().await)
    };
    match local {
        true => local::with_server(&config.load()?, false, work).await,
        false => work(&server.client()?).await,
    }
}

async fn converse(tools: Tools) -> Result<()> {
    let session = tools.serve(rmcp::transport::stdio()).await;
    session.context("expected an MCP client on standard input")?.waiting().await?;
    Ok(())
}
