//! `embercell egress`.

use std::io::{self, Write};

use anyhow::Result;
use embercell_types::egress::destination::Destination;
use embercell_vmm_manager::tenants::egress_check::{self, CheckRequest, Explanation};
use reqwest::Method;

use super::admin::AdminFlags;
use super::options::EgressFlags;
use super::table;

const DENIED: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: AdminFlags,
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
    Args { command: Command::Check { destination, tenant, egress }, flags }: Args,
) -> Result<u8> {
    let request = CheckRequest { destination, tenant, egress: egress.request() };
    let explanation: Explanation = match flags.host_config()? {
        // With no tenant this needs no database, and so no root.
        Some(config) if request.tenant.is_none() => {
            egress_check::explain(request, None, &config, true).await?
        }
        _ => {
            flags
                .with(async |client| client.call(Method::POST, &["egress", "check"], Some(&request)).await)
                .await?
        }
    };
    if flags.json { table::print_json(&explanation) } else { print(&explanation) }?;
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
