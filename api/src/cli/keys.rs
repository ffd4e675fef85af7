//! `embercell keys`.

use std::io::{self, Write};

use anyhow::Result;
use embercell_client::Client;
use embercell_types::request::Tier;
use embercell_types::tenancy::{Key, KeyRequest, NewKey, Role};
use reqwest::Method;
use uuid::Uuid;

use super::admin::AdminFlags;
use super::pages::list;
use super::table::{self, or_dash, time};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a key, and print it this once
    Create {
        /// An operator makes the tenant if it is new [default: your key's; on the host, `default`]
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Tasks belong to the owner, and so outlive the key [default: default]
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
        /// monitor, read_only, user, admin or operator [default: user]
        #[arg(long, value_parser = |name: &str| name.replace('-', "_").parse::<Role>())]
        role: Option<Role>,
        /// The loosest tier it may ask for: untrusted, standard or trusted [default: untrusted]
        #[arg(long, value_name = "TIER")]
        tier_floor: Option<Tier>,
        /// Let it expire after this long
        #[arg(long, value_name = "SECONDS")]
        ttl_seconds: Option<u32>,
    },
    /// List keys, newest first (the default)
    List {
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// Revoke a key, and end its open requests
    Revoke { id: Uuid },
}

pub async fn run(Args { command, flags }: Args) -> Result<()> {
    let work = async |client: &Client| {
        match command.unwrap_or(Command::List { tenant: None }) {
            Command::Create { tenant, owner, role, tier_floor, ttl_seconds } => {
                let request = KeyRequest { tenant, owner, role, tier_floor, ttl_seconds };
                let new: NewKey = client.call(Method::POST, &["keys"], Some(&request)).await?;
                if flags.json { table::print_json(&new) } else { writeln!(io::stdout(), "{}", new.key) }
            }
            Command::List { tenant } => {
                let keys: Vec<Key> = list(client, "keys", &[("tenant", tenant)], usize::MAX).await?;
                if flags.json { table::print_json(&keys) } else { print(&keys) }
            }
            Command::Revoke { id } => {
                let key: Key =
                    client.fetch(client.request(Method::DELETE, &["keys", &id.to_string()])).await?;
                if flags.json { table::print_json(&key) } else { print(&[key]) }
            }
        }?;
        Ok(())
    };
    flags.with(work).await
}

fn print(keys: &[Key]) -> io::Result<()> {
    let rows = keys.iter().map(|key| {
        let [expires, revoked] = [key.expires_at, key.revoked_at].map(|at| or_dash(at.map(time)));
        [
            key.id.to_string(),
            key.tenant.clone(),
            key.owner.clone(),
            key.role.to_string(),
            key.tier_floor.to_string(),
            expires,
            revoked,
        ]
    });
    table::print_with_header(["ID", "TENANT", "OWNER", "ROLE", "TIER FLOOR", "EXPIRES", "REVOKED"], rows)
}
