//! `embercell egress`.

use std::io::{self, Write};

use anyhow::Result;
use embercell_types::egress::destination::Destination;
use embercell_vmm_manager::egress::check::{self, CheckRequest, Explanation};
use reqwest::Method;

use super::admin::{Admin, Place};
use super::options::EgressFlags;
use super::table;

const DENIED: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Explain whether a task could reach a destination; exits with 3 if not
    #[command(
        after_help = "With no --allow or --allow-internet, the task is taken to ask for the destination. \
        With --config, any file can be tried before it is put to use."
    )]
    Check {
        #[arg(value_name = "HOST:PORT")]
        destination: Destination,
        /// Whose ceiling applies too [default: your key's; on the host, none]
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        #[command(flatten)]
        egress: EgressFlags,
    },
}

pub async fn run(
    Args { command: Command::Check { destination, tenant, egress }, place }: Args,
) -> Result<u8> {
    let request = CheckRequest { destination, tenant: tenant.clone(), egress: egress.request() };
    let explanation: Explanation = match (place.host_config()?, tenant) {
        // This needs no database, and so no root.
        (Some(config), None) => check::explain(request, None, &config, true).await?,
        (_, tenant) => {
            let work = async |admin: &Admin| match admin {
                Admin::Server(client) => {
                    client.call(Method::POST, &["egress", "check"], Some(&request)).await
                }
                Admin::Host(_, config) => {
                    let settings = admin.tenant(&tenant.unwrap_or_default()).await?.settings;
                    Ok(check::explain(request, Some(&settings), config, true).await?)
                }
            };
            place.with(work).await?
        }
    };
    if place.json { table::print_json(&explanation) } else { print(&explanation) }?;
    Ok(if explanation.allowed { 0 } else { DENIED })
}

fn print(Explanation { destination, reason, error, steps, .. }: &Explanation) -> io::Result<()> {
    let rows = steps.iter().map(|step| {
        [
            step.address.map_or(step.name.replace('_', " "), |address| address.to_string()),
            if step.passed { "yes" } else { "no" }.into(),
            step.detail.clone(),
        ]
    });
    table::print(rows, usize::MAX)?;
    match (reason, error) {
        (Some(reason), _) => writeln!(io::stdout(), "{destination} is denied ({reason})"),
        (_, Some(error)) => {
            writeln!(io::stdout(), "{destination} is allowed, but has no address now ({error})")
        }
        _ => writeln!(io::stdout(), "{destination} is allowed"),
    }
}
