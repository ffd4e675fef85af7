//! `embercell tasks`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use embercell_client::Client;
use embercell_types::record::{Channel, State, Task};
use embercell_types::visibility::Visibility;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use super::options::{Server, name_and_value};
use super::sharing::set_visibility;
use super::table::{self, or_dash};
use super::{download, ledger, pages};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    server: Server,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List tasks, newest first (the default)
    List {
        #[command(flatten)]
        filter: Filter,
        /// The most tasks to list
        #[arg(long, default_value_t = USUAL_LIMIT)]
        limit: usize,
    },
    /// Show one task
    Show { id: Uuid },
    /// Copy a task's output to standard output and standard error
    Output {
        id: Uuid,
        /// Go on until the task is done
        #[arg(short, long)]
        follow: bool,
    },
    /// Save a task's artifacts
    Download {
        id: Uuid,
        #[arg(long, value_name = "FOLDER", default_value = ".")]
        out_dir: PathBuf,
    },
    /// Print a task's signed receipt
    Receipt { id: Uuid },
    /// Print the public key that checks this server's receipts, or in a fleet each node's
    ReceiptKey,
    /// Cancel tasks, by id or by filter, and print their ids
    Cancel {
        #[arg(conflicts_with = "Filter", required_unless_present = "Filter")]
        ids: Vec<Uuid>,
        #[command(flatten)]
        filter: Filter,
    },
    /// Let every key of the tenant see tasks, with their output and artifacts
    Share {
        #[arg(required = true)]
        ids: Vec<Uuid>,
    },
    /// Make tasks private again
    Unshare {
        #[arg(required = true)]
        ids: Vec<Uuid>,
    },
    /// Forget tasks that are done, with their output and artifacts
    Delete {
        #[arg(required = true)]
        ids: Vec<Uuid>,
    },
}

const USUAL_LIMIT: usize = 50;

#[derive(clap::Args, Default)]
struct Filter {
    /// Only tasks with this label; repeat to require several
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    label: Vec<(String, String)>,
    /// Only tasks in one of these states
    #[arg(long, value_delimiter = ',')]
    state: Vec<State>,
    /// Only this tenant's tasks
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only this owner's tasks
    #[arg(long, value_name = "NAME")]
    owner: Option<String>,
}

impl Filter {
    fn query(&self) -> Vec<(&'static str, String)> {
        let labels = self.label.iter().map(|(name, value)| ("label", format!("{name}={value}")));
        let whose = [("tenant", &self.tenant), ("owner", &self.owner)]
            .into_iter()
            .filter_map(|(key, name)| Some((key, name.clone()?)));
        labels.chain(whose).chain(self.state.iter().map(|state| ("state", state.to_string()))).collect()
    }
}

pub async fn run(Args { command, server, json }: Args) -> Result<()> {
    let client = &server.client()?;
    let fetch = async |id| client.send(client.task_request(Method::GET, id, &[])).await;
    match command.unwrap_or(Command::List { filter: Filter::default(), limit: USUAL_LIMIT }) {
        Command::List { filter, limit } if json => {
            table::print_json(&pages::list::<Value>(client, "tasks", &filter.query(), limit).await?)?
        }
        Command::List { filter, limit } => {
            print_list(&pages::list(client, "tasks", &filter.query(), limit).await?)?
        }
        Command::Show { id } if json => table::print_json(&fetch(id).await?.json::<Value>().await?)?,
        Command::Show { id } => print_one(&fetch(id).await?.json().await?)?,
        Command::Output { id, follow } => {
            copy_output(client, &fetch(id).await?.json().await?, follow).await?
        }
        Command::Download { id, out_dir } => {
            let task: Task = fetch(id).await?.json().await?;
            anyhow::ensure!(task.done, "the task is not done, so it has no artifacts yet");
            download::artifacts(client, &task, &out_dir).await?;
        }
        Command::Receipt { id } => table::print_json(
            &client.send(client.task_request(Method::GET, id, &["receipt"])).await?.json::<Value>().await?,
        )?,
        Command::ReceiptKey => match pages::all::<Value>(client, "receipt-keys").await? {
            keys if json => table::print_json(&keys)?,
            keys => {
                let lines = keys.iter().filter_map(|key| key["public_key_pem"].as_str()).flat_map(str::lines);
                table::print(lines.map(|line| [line.to_owned()]), usize::MAX)?
            }
        },
        Command::Cancel { ids, filter } => match cancel(client, ids, &filter).await? {
            ids if json => table::print_json(&ids)?,
            ids => ids.iter().try_for_each(|id| writeln!(io::stdout(), "{id}"))?,
        },
        Command::Share { ids } => set_visibility(client, "tasks", &ids, Visibility::Tenant).await?,
        Command::Unshare { ids } => set_visibility(client, "tasks", &ids, Visibility::Owner).await?,
        Command::Delete { ids } => {
            for id in ids {
                client.send(client.task_request(Method::DELETE, id, &[])).await?;
            }
        }
    }
    Ok(())
}

pub async fn copy_output(client: &Client, task: &Task, follow: bool) -> Result<()> {
    let stdout = client.copy_output(task, Channel::Stdout, follow, tokio::io::stdout());
    let stderr = client.copy_output(task, Channel::Stderr, follow, tokio::io::stderr());
    tokio::try_join!(stdout, stderr).map(drop)
}

async fn cancel(client: &Client, ids: Vec<Uuid>, filter: &Filter) -> Result<Vec<Uuid>> {
    #[derive(Deserialize)]
    struct Answer {
        cancelled: Vec<Uuid>,
    }
    if ids.is_empty() {
        let request = client.request(Method::POST, &["tasks", "cancel"]).query(&filter.query());
        return Ok(client.send(request).await?.json::<Answer>().await?.cancelled);
    }
    for id in &ids {
        client.send(client.task_request(Method::POST, *id, &["cancel"]).query(&[("wait", 60)])).await?;
    }
    Ok(ids)
}

fn exit_of(task: &Task) -> String {
    task.signal.map_or_else(|| or_dash(task.exit_code), |signal| format!("signal {signal}"))
}

fn print_list(tasks: &[Task]) -> io::Result<()> {
    let rows = tasks.iter().map(|task| {
        let whose = format!("{}/{}", task.tenant, task.owner);
        let created = table::time(task.created_at);
        [task.id.to_string(), whose, task.state.to_string(), exit_of(task), created, task.command.join(" ")]
    });
    table::print_with_header(["ID", "OWNER", "STATE", "EXIT", "CREATED", "COMMAND"], rows)
}

pub fn isolation_of(Task { isolation, .. }: &Task) -> String {
    let tier = isolation.tier;
    let runtime = isolation.runtime;
    let user = &isolation.user;
    let start = or_dash(isolation.start);
    format!("tier {tier}, runtime {runtime}, user {user}, start {start}")
}

fn print_one(task: &Task) -> io::Result<()> {
    let mut rows = vec![
        ("id", task.id.to_string()),
        ("owner", format!("{}/{}", task.tenant, task.owner)),
        ("visibility", task.visibility.to_string()),
        ("command", task.command.join(" ")),
        ("state", task.state.to_string()),
        ("exit", exit_of(task)),
        ("error", or_dash(task.error.as_ref().map(|error| &error.message))),
        ("attempt", task.attempt.to_string()),
        ("image", format!("{} ({})", task.image, task.isolation.image_digest)),
        ("isolation", isolation_of(task)),
        ("resources", task.resources.to_string()),
        ("created", task.created_at.to_string()),
        ("started", or_dash(task.started_at)),
        ("ended", or_dash(task.ended_at)),
    ];
    for (name, output) in [("stdout", &task.stdout), ("stderr", &task.stderr)] {
        rows.push((
            name,
            format!("{} bytes{}", output.size_bytes, if output.truncated { ", truncated" } else { "" }),
        ));
    }
    rows.extend(task.labels.iter().map(|(name, value)| ("label", format!("{name}={value}"))));
    rows.extend(
        task.artifacts.iter().map(|file| ("artifact", format!("{} ({} bytes)", file.path, file.size_bytes))),
    );
    rows.extend(task.egress.ledger.allowed.iter().map(|row| ("allowed", ledger::allowed(row))));
    rows.extend(task.egress.ledger.denied.iter().map(|row| ("denied", ledger::denied(row))));
    rows.extend(task.egress.ledger.incomplete.then(|| ("egress", "some of its record was lost".into())));
    table::print(rows.into_iter().map(|(name, value)| [name.to_owned(), value]), 2000)
}
