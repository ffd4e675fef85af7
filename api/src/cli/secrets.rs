//! `embercell secrets`.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, Result};
use embercell_policy::Caller;
use embercell_types::egress::entry::Entry;
use embercell_types::tenancy::{Secret, SecretRequest};
use embercell_types::visibility::{Visibility, VisibilityRequest};
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::secrets::{Secrets, Whose};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use reqwest::Method;

use super::admin::{Admin, Place};
use super::pages::{PAGE, all_pages, list};
use super::table;
use crate::signals::StopSignals;

/// Well over what is accepted, so that a value which is too long is refused and not cut.
const MAX_INPUT_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Whose secrets [default: your key's; on the host, `default`; a list has all that you may see]
    #[arg(long, value_name = "NAME", global = true)]
    tenant: Option<String>,
    /// Whose secret to show, change or delete, where several owners have the name
    #[arg(long, value_name = "NAME", global = true)]
    owner: Option<String>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List secrets, without their values (the default)
    List,
    /// Show one secret, without its value
    Show { name: String },
    /// Make a secret; its value is read from standard input
    Create(Binding),
    /// Replace a secret's hosts and value, also for running tasks; the value is read from standard input
    Replace(Binding),
    /// Let all of the tenant's tasks use a secret
    Share { name: String },
    /// Let only its owner's tasks use a secret, from now on
    Unshare { name: String },
    /// Delete a secret, also for running tasks
    Delete { name: String },
}

/// The value has no flag, because other users can read a command line.
#[derive(clap::Args)]
struct Binding {
    name: String,
    /// A host that the value may be sent to, such as api.example.com or *.example.org:8443
    #[arg(long, value_name = "HOST[:PORT]", required = true, value_delimiter = ',')]
    host: Vec<Entry>,
    /// The header in which the placeholder is replaced [default: Authorization, or the one it has]
    #[arg(long, value_name = "NAME")]
    header: Option<String>,
    /// owner or tenant [default: tenant with an admin's key, owner with a user's, or the one it has]
    #[arg(long, value_name = "WHO")]
    visibility: Option<Visibility>,
}

impl Binding {
    async fn request(self, tenant: Option<&str>) -> Result<SecretRequest> {
        let text = read_value().await.context("cannot read the value from standard input")?;
        // A file or `echo` adds a line end, and Windows may add a byte order mark.
        let value = Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned());
        let (name, hosts, tenant) = (Some(self.name), Some(self.host), tenant.map(String::from));
        Ok(SecretRequest { name, tenant, hosts, header: self.header, value, visibility: self.visibility })
    }
}

async fn read_value() -> Result<String> {
    if !io::stdin().is_terminal() {
        return Ok(io::read_to_string(io::stdin().take(MAX_INPUT_BYTES))?);
    }
    // Caught, so that Ctrl-C does not leave the terminal without its echo.
    let (mut signals, usual) = (StopSignals::catch()?, tcgetattr(io::stdin())?);
    let mut silent = usual.clone();
    silent.local_flags.remove(LocalFlags::ECHO);
    tcsetattr(io::stdin(), SetArg::TCSANOW, &silent)?;
    eprint!("Value: ");
    let line = tokio::select! {
        line = tokio::task::spawn_blocking(|| io::stdin().lock().lines().next()) => line.ok().flatten(),
        _ = signals.next() => None,
    };
    eprintln!();
    tcsetattr(io::stdin(), SetArg::TCSANOW, &usual)?;
    Ok(line.context("there was none")??)
}

pub async fn run(Args { command, tenant, owner, place }: Args) -> Result<()> {
    let whose = &Whose { tenant, owner };
    let tenant = whose.tenant.as_deref();
    let work = async |admin: &Admin| {
        let secret = match command.unwrap_or(Command::List) {
            Command::List => {
                let secrets = admin.secrets(tenant).await?;
                return Ok(if place.json { table::print_json(&secrets) } else { print(&secrets) }?);
            }
            Command::Delete { name } => return admin.delete_secret(whose, &name).await,
            Command::Show { name } => admin.secret(whose, &name).await?,
            Command::Create(_) if whose.owner.is_some() => {
                anyhow::bail!("a new secret's owner is that of the key which makes it")
            }
            Command::Share { name } => admin.set_secret_visibility(whose, &name, Visibility::Tenant).await?,
            Command::Unshare { name } => admin.set_secret_visibility(whose, &name, Visibility::Owner).await?,
            Command::Create(binding) => admin.create_secret(binding.request(tenant).await?).await?,
            Command::Replace(mut binding) => {
                binding.header.get_or_insert(admin.secret(whose, &binding.name).await?.header);
                admin.replace_secret(whose, &binding.name.clone(), binding.request(tenant).await?).await?
            }
        };
        Ok(if place.json { table::print_json(&secret) } else { print(&[secret]) }?)
    };
    place.with(work).await.map_err(|error| match error.downcast_ref() {
        Some(Error::NotFound("tenant")) if tenant.is_none() => {
            anyhow::anyhow!("on the host, say whose secret with --tenant NAME")
        }
        _ => error,
    })
}

impl Admin {
    async fn create_secret(&self, request: SecretRequest) -> Result<Secret> {
        match self {
            Self::Host(store, config) => {
                Ok(Secrets::new(store, config).create(&Caller::host(), request).await?)
            }
            Self::Server(client) => client.call(Method::POST, &["secrets"], Some(&request)).await,
        }
    }

    async fn replace_secret(&self, whose: &Whose, name: &str, request: SecretRequest) -> Result<Secret> {
        match self {
            Self::Host(store, config) => Ok(Secrets::new(store, config)
                .replace(&Caller::host(), name, whose.owner.clone(), request)
                .await?),
            Self::Server(client) => {
                let request = client.request(Method::PUT, &["secrets", name]).query(whose).json(&request);
                Ok(client.send(request).await?.json().await?)
            }
        }
    }

    async fn set_secret_visibility(
        &self,
        whose: &Whose,
        name: &str,
        visibility: Visibility,
    ) -> Result<Secret> {
        match self {
            Self::Host(store, config) => Ok(Secrets::new(store, config)
                .set_visibility(&Caller::host(), whose, name, visibility)
                .await?),
            Self::Server(client) => {
                let request = client.request(Method::PATCH, &["secrets", name]).query(whose);
                Ok(client.send(request.json(&VisibilityRequest { visibility })).await?.json().await?)
            }
        }
    }

    async fn secret(&self, whose: &Whose, name: &str) -> Result<Secret> {
        match self {
            Self::Host(store, config) => {
                Ok(Secrets::new(store, config).get(&Caller::host(), whose, name).await?)
            }
            Self::Server(client) => {
                let request = client.request(Method::GET, &["secrets", name]).query(whose);
                Ok(client.send(request).await?.json().await?)
            }
        }
    }

    async fn secrets(&self, tenant: Option<&str>) -> Result<Vec<Secret>> {
        match self {
            Self::Host(store, config) => {
                let page = async |cursor: Option<String>| {
                    Ok(Secrets::new(store, config)
                        .list(&Caller::host(), tenant, cursor.as_deref(), PAGE)
                        .await?)
                };
                all_pages(usize::MAX, page).await
            }
            Self::Server(client) => {
                list(
                    client,
                    "secrets",
                    &Vec::from_iter(tenant.map(|name| ("tenant", name.into()))),
                    usize::MAX,
                )
                .await
            }
        }
    }

    async fn delete_secret(&self, whose: &Whose, name: &str) -> Result<()> {
        match self {
            Self::Host(store, config) => {
                Ok(Secrets::new(store, config).delete(&Caller::host(), whose, name).await?)
            }
            Self::Server(client) => {
                client.send(client.request(Method::DELETE, &["secrets", name]).query(whose)).await.map(drop)
            }
        }
    }
}

fn print(secrets: &[Secret]) -> io::Result<()> {
    let rows = secrets.iter().map(
        |Secret { name, tenant, owner, visibility, hosts, header, updated_at, .. }| {
            [
                name.clone(),
                tenant.clone(),
                header.clone(),
                table::time(*updated_at),
                table::joined(hosts),
                owner.clone(),
                visibility.to_string(),
            ]
        },
    );
    table::print_with_header(["NAME", "TENANT", "HEADER", "UPDATED", "HOSTS", "OWNER", "VISIBILITY"], rows)
}
