//! `embercell nodes`.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use embercell_policy::Caller;
use embercell_sys::host;
use embercell_types::node::{Node, NodeState};
use embercell_vmm_manager::move_in::move_in;
use embercell_vmm_manager::nodes::Nodes;
use reqwest::Method;
use tokio::time::Instant;
use uuid::Uuid;

use super::admin::{Admin, Place};
use super::pages::{PAGE, all_pages, list};
use super::table::{self, time};

/// Nothing tells a client that a node's last task has ended.
const ASK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the fleet's nodes (the default)
    List,
    /// Give a node no new work, and let what it has go on
    Drain {
        /// Its name or id
        node: String,
        /// Wait until it runs nothing, and fail if that takes longer than this
        #[arg(long, value_name = "SECONDS")]
        wait: Option<u32>,
    },
    /// Give a drained node work again
    Resume {
        /// Its name or id
        node: String,
    },
    /// Forget a node that is down for good, with the paused sandboxes and snapshots on its disk
    Remove {
        /// Its name or id
        node: String,
    },
    /// Carry this host's own keys, tasks and images into the fleet that its config names
    MoveIn,
}

pub async fn run(Args { command, place }: Args) -> Result<()> {
    let show = |node: Node| if place.json { table::print_json(&node) } else { print(&[node]) };
    let work = async |admin: &Admin| match &command {
        Some(Command::Drain { node, wait }) => {
            let node = change(admin, find(admin, node).await?, true).await?;
            Ok(show(match wait {
                Some(seconds) => until_idle(admin, node, *seconds).await?,
                None => node,
            })?)
        }
        Some(Command::Resume { node }) => Ok(show(change(admin, find(admin, node).await?, false).await?)?),
        Some(Command::Remove { node }) => remove(admin, find(admin, node).await?).await,
        _ => match all(admin).await? {
            nodes if place.json => Ok(table::print_json(&nodes)?),
            nodes if nodes.is_empty() => {
                bail!("there are no nodes; a host becomes one with database_url and object_store_url")
            }
            nodes => Ok(print(&nodes)?),
        },
    };
    if !matches!(command, Some(Command::MoveIn)) {
        return place.with(work).await;
    }
    host::check_root()?;
    move_in(
        &place
            .host_config()?
            .context("this works on the host alone; unset EMBERCELL_KEY or pass --config")?,
    )
    .await?;
    eprintln!("This host's records are in the fleet. Its own database is kept as embercell.db.moved.");
    Ok(())
}

async fn all(admin: &Admin) -> Result<Vec<Node>> {
    let mut nodes: Vec<Node> = match admin {
        Admin::Host(store, _) => {
            let page = async |cursor: Option<String>| {
                let cursor = cursor.map(|cursor| cursor.parse()).transpose()?;
                Ok(Nodes(store).list(&Caller::host(), cursor, PAGE).await?)
            };
            all_pages(usize::MAX, page).await?
        }
        Admin::Server(client) => list(client, "nodes", &[], usize::MAX).await?,
    };
    nodes.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(nodes)
}

async fn find(admin: &Admin, given: &str) -> Result<Uuid> {
    let is_meant = |node: &Node| node.name == given || given.parse() == Ok(node.id);
    match Vec::from_iter(all(admin).await?.into_iter().filter(is_meant).map(|node| node.id))[..] {
        [id] => Ok(id),
        [] => bail!("there is no node {given:?}; `embercell nodes` lists them"),
        _ => bail!("several nodes are called {given}; give an id, which `embercell nodes` shows"),
    }
}

async fn change(admin: &Admin, id: Uuid, is_drained: bool) -> Result<Node> {
    let verb = if is_drained { "drain" } else { "resume" };
    match admin {
        Admin::Host(store, _) => Ok(Nodes(store).set_drained(&Caller::host(), id, is_drained).await?),
        Admin::Server(client) => {
            client.call(Method::POST, &["nodes", &id.to_string(), verb], None::<&()>).await
        }
    }
}

async fn remove(admin: &Admin, id: Uuid) -> Result<()> {
    match admin {
        Admin::Host(store, _) => Ok(Nodes(store).remove(&Caller::host(), id).await?),
        Admin::Server(client) => {
            client.send(client.request(Method::DELETE, &["nodes", &id.to_string()])).await.map(drop)
        }
    }
}

async fn until_idle(admin: &Admin, mut node: Node, seconds: u32) -> Result<Node> {
    let deadline = Instant::now() + Duration::from_secs(seconds.into());
    while node.running > 0 {
        if Instant::now() >= deadline {
            bail!("{} takes no new work, and still has {} tasks and sandboxes", node.name, node.running);
        }
        tokio::time::sleep(ASK_EVERY).await;
        node = match admin {
            Admin::Host(store, _) => Nodes(store).get(&Caller::host(), node.id).await?,
            Admin::Server(client) => {
                client.call(Method::GET, &["nodes", &node.id.to_string()], None::<&()>).await?
            }
        };
    }
    Ok(node)
}

fn print(nodes: &[Node]) -> io::Result<()> {
    let rows = nodes.iter().map(|Node { id, name, address, state, seen_at, running, report, .. }| {
        let tiers =
            Vec::from_iter(report.tiers.iter().map(|proved| format!("{}:{}", proved.tier, proved.runtime)));
        let is_down = *state == NodeState::Down;
        [
            name.clone(),
            match is_down {
                true if address.is_empty() => "not yet started".into(),
                true => format!("down since {}", time(*seen_at)),
                false => state.to_string(),
            },
            running.to_string(),
            table::or_dash((!is_down).then(|| format!("{} of {}", report.free.cpus, report.capacity.cpus))),
            table::joined(if is_down { &[] } else { &tiers[..] }),
            report.version.clone(),
            address.clone(),
            id.to_string(),
        ]
    });
    table::print_with_header(
        ["NAME", "STATE", "RUNNING", "FREE CPUS", "TIERS", "VERSION", "ADDRESS", "ID"],
        rows,
    )
}
