//! `embercell tenants usage`.

use anyhow::Result;
use embercell_client::Client;
use embercell_types::moment;
use embercell_types::tenancy::Tenant;
use embercell_types::usage::TenantUsage;
use jiff::Timestamp;
use reqwest::Method;

use super::{pages, table};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every tenant]
    name: Option<String>,
    /// A date, or a time with its zone; it is rounded down to the hour
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    since: Option<Timestamp>,
    /// The same, and the hour that it names is left out
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    until: Option<Timestamp>,
}

pub async fn run(client: &Client, Args { name, since, until }: Args, json: bool) -> Result<()> {
    let names = match name {
        Some(name) => vec![name],
        None => {
            pages::all::<Tenant>(client, "tenants").await?.into_iter().map(|tenant| tenant.name).collect()
        }
    };
    let mut usages: Vec<TenantUsage> = Vec::new();
    for name in names {
        let request = client.request(Method::GET, &["tenants", &name, "usage"]);
        usages.push(client.fetch(request.query(&[("since", since), ("until", until)])).await?);
    }
    let seconds = |milliseconds: u64| format!("{:.1}", milliseconds as f64 / 1000.0);
    let rows = usages.iter().map(|TenantUsage { tenant, total, .. }| {
        [
            tenant.clone(),
            total.tasks.to_string(),
            seconds(total.run_ms),
            seconds(total.cpu_ms),
            seconds(total.reserved_memory_mib_ms),
            seconds(total.peak_memory_mib_ms),
            total.input_bytes.to_string(),
            (total.output_bytes + total.artifact_bytes).to_string(),
            total.egress_sent_bytes.to_string(),
            total.egress_received_bytes.to_string(),
        ]
    });
    let header = [
        "TENANT",
        "TASKS",
        "RUN S",
        "CPU S",
        "RESERVED MIB S",
        "PEAK MIB S",
        "BYTES IN",
        "BYTES OUT",
        "SENT",
        "RECEIVED",
    ];
    Ok(if json { table::print_json(&usages) } else { table::print_with_header(header, rows) }?)
}
