//! `embercell secrets`.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, Result};
use embercell_client::Client;
use embercell_types::egress::entry::Entry;
use embercell_types::tenancy::{Secret, SecretRequest};
use embercell_types::visibility::{Visibility, VisibilityRequest};
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::tenants::Whose;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use reqwest::Method;

use super::admin::AdminFlags;
use super::pages::list;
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
    flags: AdminFlags,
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
        Ok(SecretRequest {
            name: Some(self.name),
            tenant: tenant.map(String::from),
            hosts: Some(self.host),
            header: self.header,
            value,
            visibility: self.visibility,
        })
    }
}

async fn read_value() -> Result<String> {
    if !io::stdin().is_terminal() {
        return Ok(io::read_to_string(io::stdin().take(MAX_INPUT_BYTES))?);
    }
    // Caught, so that Ctrl-C does not leave the terminal without its echo.
    let mut signals = StopSignals::catch()?;
    let usual = tcgetattr(io::stdin())?;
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

pub async fn run(Args { command, tenant, owner, flags }: Args) -> Result<()> {
    let whose = &Whose { tenant, owner };
    let tenant = whose.tenant.as_deref();
    let work = async |client: &Client| {
        let request = |method, name: &str| client.request(method, &["secrets", name]).query(whose);
        let set_visibility =
            |name: &str, visibility| request(Method::PATCH, name).json(&VisibilityRequest { visibility });
        let request = match command.unwrap_or(Command::List) {
            Command::List => {
                let secrets: Vec<Secret> = list(client, "secrets", &[("tenant", tenant)], usize::MAX).await?;
                return Ok(if flags.json { table::print_json(&secrets) } else { print(&secrets) }?);
            }
            Command::Delete { name } => return client.send(request(Method::DELETE, &name)).await.map(drop),
            Command::Show { name } => request(Method::GET, &name),
            Command::Create(_) if whose.owner.is_some() => {
                anyhow::bail!("a new secret's owner is that of the key which makes it")
            }
            Command::Share { name } => set_visibility(&name, Visibility::Tenant),
            Command::Unshare { name } => set_visibility(&name, Visibility::Owner),
            Command::Create(binding) => {
                client.request(Method::POST, &["secrets"]).json(&binding.request(tenant).await?)
            }
            Command::Replace(mut binding) => {
                let current: Secret = client.fetch(request(Method::GET, &binding.name)).await?;
                binding.header.get_or_insert(current.header);
                request(Method::PUT, &binding.name).json(&binding.request(tenant).await?)
            }
        };
        let secret: Secret = client.fetch(request).await?;
        Ok(if flags.json { table::print_json(&secret) } else { print(&[secret]) }?)
    };
    match flags.with(work).await {
        Err(error) if tenant.is_none() && error.to_string() == Error::NotFound("tenant").to_string() => {
            anyhow::bail!("on the host, say whose secret with --tenant NAME")
        }
        outcome => outcome,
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
