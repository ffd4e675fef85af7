//! The flags that say what a new sandbox is made of.

use anyhow::Result;
use embercell_client::Client;
use embercell_types::request::{CommandLine, Tier};
use embercell_types::sandbox::{CommandRequest, SandboxRecord, SandboxRequest};
use reqwest::Method;

use crate::cli::copy_in;
use crate::cli::options::{EgressFlags, SizeFlags, name_and_value, secrets, variables};

/// Who a command runs as, where, and with which variables.
#[derive(clap::Args)]
pub struct Setting {
    /// Set a variable; with no value, pass on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The working folder
    #[arg(short, long, value_name = "PATH")]
    workdir: Option<String>,
    /// The user to run as
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl Setting {
    pub fn request(&self, command: Vec<String>) -> Result<CommandRequest> {
        let user = self.user.clone();
        let workdir = self.workdir.clone();
        let env = Some(variables(&self.env)?);
        Ok(CommandRequest {
            command: Some(CommandLine::Argv(command)),
            user,
            workdir,
            env,
            ..CommandRequest::default()
        })
    }
}

#[derive(clap::Args)]
pub struct Environment {
    /// The image: a name, or a reference such as python:3.12-slim
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Start from this snapshot, in place of an image
    #[arg(long, value_name = "NAME", conflicts_with = "image")]
    snapshot: Option<String>,
    /// Boot the snapshot's disk, and do without its memory
    #[arg(long, requires = "snapshot")]
    from_disk: bool,
    /// untrusted, standard or trusted [default: untrusted]
    #[arg(long)]
    tier: Option<Tier>,
    #[command(flatten)]
    size: SizeFlags,
    #[command(flatten)]
    setting: Setting,
    /// Copy a file or folder in, to the working folder or to PATH
    #[arg(long, value_name = "LOCAL[:PATH]")]
    copy_in: Vec<String>,
    #[command(flatten)]
    egress: EgressFlags,
    /// Set a variable to the placeholder of a secret; with no name, the one called VARIABLE
    #[arg(long, value_name = "VARIABLE[=NAME]")]
    secret: Vec<String>,
    /// Label the sandbox
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    label: Vec<(String, String)>,
}

impl Environment {
    /// Creates a sandbox with the lifetime and the command in `rest`. It may still be queued on return.
    pub async fn create(&self, client: &Client, rest: SandboxRequest) -> Result<SandboxRecord> {
        let CommandRequest { user, workdir, env, .. } = self.setting.request(Vec::new())?;
        let files = copy_in::upload(client, &self.copy_in).await?;
        let request = SandboxRequest {
            image: self.image.clone(),
            snapshot: self.snapshot.clone(),
            from_disk: Some(self.from_disk),
            tier: self.tier,
            user,
            env,
            workdir,
            files: (!files.is_empty()).then(|| files.clone()),
            resources: self.size.resources(),
            egress: self.egress.request(),
            secrets: (!self.secret.is_empty()).then(|| secrets(&self.secret)),
            labels: Some(self.label.iter().cloned().collect()),
            ..rest
        };
        let post = || client.request(Method::POST, &["sandboxes"]).query(&[("wait", 2)]).json(&request);
        let created = client.create(post).await;
        copy_in::discard(client, &files).await;
        created
    }
}
