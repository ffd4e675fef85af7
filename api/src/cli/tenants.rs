//! `embercell tenants`.

use std::io;

use anyhow::Result;
use embercell_client::Client;
use embercell_types::tenancy::{Tenant, TenantRequest};
use reqwest::Method;
use serde_json::{Value, json};

use super::admin::AdminFlags;
use super::options::name_and_value;
use super::{pages, table, usage};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List tenants (the default)
    List,
    /// Show one tenant
    Show { name: String },
    /// Make a tenant
    Create(Changes),
    /// Change the settings that are named, and keep the rest
    Update(Changes),
    /// Delete a tenant that has no tasks, sandboxes, snapshots, uploads or images, with its keys and secrets
    Delete { name: String },
    /// Add up what tenants' tasks have used
    Usage(usage::Args),
}

#[derive(clap::Args)]
struct Changes {
    name: String,
    /// Whether its tasks may run as root
    #[arg(long, value_name = "true|false")]
    allow_root: Option<bool>,
    /// running_tasks, cpus, memory_mib, queued_tasks, requests_per_second or stored_mib; no number unsets it
    #[arg(long, value_name = "NAME=[N]", value_parser = amount)]
    quota: Vec<(String, Option<u32>)>,
    /// The cpus, memory_mib or disk_mib of a request that is silent
    #[arg(long, value_name = "NAME=[N]", value_parser = amount)]
    default_resources: Vec<(String, Option<u32>)>,
    /// The most cpus, memory_mib or disk_mib of one task
    #[arg(long, value_name = "NAME=[N]", value_parser = amount)]
    max_resources: Vec<(String, Option<u32>)>,
    /// Narrow what its tasks may reach: allow, allow_private or deny with a list, or allow_internet with true or
    /// false; `[]` is an empty list, and nothing after the `=` unsets it
    #[arg(long, value_name = "NAME=[A,B…]", value_parser = egress_setting)]
    egress: Vec<(String, Value)>,
}

fn amount(text: &str) -> Result<(String, Option<u32>)> {
    let (name, number) = name_and_value(text).map_err(anyhow::Error::msg)?;
    Ok((name.replace('-', "_"), (!number.is_empty()).then(|| number.parse()).transpose()?))
}

fn egress_setting(text: &str) -> Result<(String, Value)> {
    let (name, value) = name_and_value(text).map_err(anyhow::Error::msg)?;
    let value = match value.as_str() {
        "" => Value::Null,
        "true" | "false" | "[]" => value.parse()?,
        list => list.split(',').map(str::trim).collect(),
    };
    Ok((name.replace('-', "_"), value))
}

impl Changes {
    fn patch(&self) -> Value {
        let mut patch = json!({"name": self.name});
        if let Some(allow_root) = self.allow_root {
            patch["allow_root"] = allow_root.into();
        }
        let groups = [
            ("quotas", &self.quota),
            ("default_resources", &self.default_resources),
            ("max_resources", &self.max_resources),
        ];
        for (group, amounts) in groups {
            amounts.iter().for_each(|(name, number)| patch[group][name] = json!(number));
        }
        for (name, value) in &self.egress {
            match (&mut patch["egress"][name], value) {
                (Value::Array(list), Value::Array(more)) => list.extend(more.iter().cloned()),
                (setting, _) => *setting = value.clone(),
            }
        }
        patch
    }
}

pub async fn run(Args { command, flags }: Args) -> Result<()> {
    let work = async |client: &Client| {
        let tenant: Tenant = match command.unwrap_or(Command::List) {
            Command::List => {
                let tenants: Vec<Tenant> = pages::all(client, "tenants").await?;
                return Ok(if flags.json { table::print_json(&tenants) } else { print(&tenants) }?);
            }
            Command::Delete { name } => {
                return client.send(client.request(Method::DELETE, &["tenants", &name])).await.map(drop);
            }
            Command::Usage(args) => return usage::run(client, args, flags.json).await,
            Command::Show { name } => client.fetch(client.request(Method::GET, &["tenants", &name])).await?,
            Command::Create(changes) => {
                let request: TenantRequest = serde_path_to_error::deserialize(changes.patch())?;
                client.call(Method::POST, &["tenants"], Some(&request)).await?
            }
            Command::Update(changes) => {
                client.call(Method::PATCH, &["tenants", &changes.name], Some(&changes.patch())).await?
            }
        };
        Ok(if flags.json { table::print_json(&tenant) } else { print(&[tenant]) }?)
    };
    flags.with(work).await
}

/// The settings that are set, as the flags spell them.
fn spelled(group: Value) -> String {
    let spell = |(name, value): (&String, &Value)| match value.as_array() {
        Some(list) if !list.is_empty() => {
            format!("{name}={}", table::joined(&list.iter().flat_map(Value::as_str).collect::<Vec<_>>()))
        }
        _ => format!("{name}={value}"),
    };
    let set = group.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let set: Vec<_> = set.map(spell).collect();
    if set.is_empty() { "-".into() } else { set.join(" ") }
}

fn print(tenants: &[Tenant]) -> io::Result<()> {
    let rows = tenants.iter().map(|Tenant { name, settings, stored_bytes, .. }| {
        let [quotas, default, max, egress] = [
            json!(settings.quotas),
            json!(settings.default_resources),
            json!(settings.max_resources),
            json!(settings.egress),
        ]
        .map(spelled);
        [
            name.clone(),
            settings.allow_root.to_string(),
            stored_bytes.to_string(),
            default,
            max,
            quotas,
            egress,
        ]
    });
    table::print_with_header(
        ["NAME", "ALLOW ROOT", "STORED BYTES", "DEFAULT RESOURCES", "MAX RESOURCES", "QUOTAS", "EGRESS"],
        rows,
    )
}
