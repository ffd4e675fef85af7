//! `embercell audit`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use embercell_client::Client;

use embercell_store::audit::{Actor, Chain, Entry};
use embercell_types::digest::Digest;
use embercell_types::moment;

use embercell_types::tenancy::Role;

use jiff::Timestamp;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::admin::AdminFlags;
use super::{pages, table};

/// Far above the largest entry.
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List entries, newest first (the default)
    List {
        #[command(flatten)]
        filter: Filter,
        /// The most entries to show
        #[arg(long, default_value_t = USUAL_LIMIT)]
        limit: usize,
    },
    /// Print entries as JSON, one on each line, oldest first
    Export(Filter),
    /// Check the hash chain of the whole log, and print its newest hash
    Verify {
        /// What `export` printed, or - for standard input; this needs no server [default: the log itself]
        file: Option<PathBuf>,
        /// A hash that an earlier check printed, which the log must still have
        #[arg(long, value_name = "SHA256", value_parser = parse_hash)]
        contains: Option<String>,
    },
}

const USUAL_LIMIT: usize = 50;

fn parse_hash(text: &str) -> Result<String, &'static str> {
    let digest = Digest::from_hex(text.trim().to_lowercase().trim_start_matches("sha256:"));
    digest.map(|digest| digest.hex().to_owned()).ok_or("it must be 64 hex digits")
}

#[derive(clap::Args, Default)]
struct Filter {
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Such as request.refused
    #[arg(long)]
    action: Option<String>,
    /// The id of one node of a fleet
    #[arg(long, value_name = "ID")]
    node: Option<uuid::Uuid>,
    /// A date, or a time with its zone
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    since: Option<Timestamp>,
}

impl Filter {
    fn query(&self, oldest_first: bool) -> impl Serialize {
        (
            ("tenant", &self.tenant),
            ("action", &self.action),
            ("node", self.node),
            ("since", self.since),
            ("oldest_first", oldest_first),
        )
    }

    /// Calls `visit` on each entry, oldest first, with only one page in memory.
    async fn for_each(&self, client: &Client, mut visit: impl FnMut(&Value) -> Result<()>) -> Result<()> {
        let mut cursor = None;
        loop {
            let page = pages::page(client, "audit", &self.query(true), cursor, usize::MAX).await?;
            page.items.iter().try_for_each(&mut visit)?;
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }
}

pub async fn run(Args { command, flags }: Args) -> Result<()> {
    match command.unwrap_or(Command::List { filter: Filter::default(), limit: USUAL_LIMIT }) {
        Command::List { filter, limit } => {
            let entries: Vec<Value> = flags
                .with(async |client| pages::list(client, "audit", &filter.query(false), limit).await)
                .await?;
            if flags.json { Ok(table::print_json(&entries)?) } else { print(&entries) }
        }
        Command::Export(filter) => {
            let mut output = BufWriter::new(io::stdout());
            let write =
                |entry: &Value| Ok(writeln!(output, "{}", table::printable_json(&entry.to_string()))?);
            flags.with(async |client| filter.for_each(client, write).await).await?;
            Ok(output.flush()?)
        }
        Command::Verify { file, contains } => verify(&flags, file.as_deref(), contains).await,
    }
}

async fn verify(flags: &AdminFlags, file: Option<&Path>, mut missing: Option<String>) -> Result<()> {
    let mut chain = Chain::default();
    let mut check = |entry: &Value| {
        missing.take_if(|hash| entry["sha256"] == *hash || entry["previous_sha256"] == *hash);
        Ok(chain.extend(entry)?)
    };
    match file {
        Some(path) => each_line(path, check)?,
        None => {
            let whole = async |client: &Client| {
                let outcome = Filter::default().for_each(client, &mut check).await;
                match outcome {
                    Err(error) if flags.is_remote()? => anyhow::bail!(
                        "this needs a key with the role {}; if it has that: {error}",
                        Role::Operator
                    ),
                    outcome => outcome,
                }
            };
            flags.with(whole).await?
        }
    }
    let heads = chain.finish()?;
    ensure!(!heads.is_empty(), "the log is empty");
    ensure!(
        missing.is_none(),
        "no entry has that hash: the log was rewritten or cut short, or retention removed it"
    );
    let rows = heads.iter().map(|(node, head)| [node.clone(), head.number.to_string(), head.sha256.clone()]);
    Ok(if flags.json {
        table::print_json(&heads)
    } else {
        table::print_with_header(["NODE", "INTACT THROUGH", "SHA256"], rows)
    }?)
}

fn each_line(path: &Path, mut visit: impl FnMut(&Value) -> Result<()>) -> Result<()> {
    let file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
    let mut reader = BufReader::new(file.with_context(|| format!("cannot read {}", path.display()))?);
    for number in 1u64.. {
        let mut line = String::new();
        let mut step = || -> Result<bool> {
            let length = reader.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)?;
            match line.trim_start_matches('\u{feff}').trim() {
                "" => {}
                entry => visit(&parse_entry(entry)?)?,
            }
            Ok(length > 0)
        };
        if !step().with_context(|| format!("{}, line {number}", path.display()))? {
            break;
        }
    }
    Ok(())
}

fn parse_entry(line: &str) -> Result<Value> {
    let entry: Value = serde_json::from_str(line).context("it is not an entry as `export` prints them")?;
    // The parser keeps the last of two equal keys, so no hash would cover the first.
    let [written, kept] =
        [line, &entry.to_string()].map(|text| embercell_server::json_bounds::check(text.as_bytes()).ok());
    ensure!(written.is_some() && written == kept, "it has a field twice, or more than any entry has");
    Ok(entry)
}

fn print(entries: &[Value]) -> Result<()> {
    let row = |entry: &Value| {
        let Entry { number, time, event, .. } = Entry::deserialize(entry)?;
        let actor = match event.actor {
            Actor::Key { owner, role, .. } => format!("{owner} ({role})"),
            _ => entry["actor"]["kind"].as_str().unwrap_or_default().to_owned(),
        };
        let code = event.details["code"].as_str().map_or(String::new(), |code| format!(": {code}"));
        Ok([
            number.to_string(),
            table::time(time),
            event.action,
            table::or_dash(event.tenant),
            actor,
            event.subject + &code,
        ])
    };
    let rows = entries.iter().map(row).collect::<Result<Vec<_>>>()?;
    Ok(table::print_with_header(
        ["NUMBER", "TIME", "ACTION", "TENANT", "ACTOR", "SUBJECT"],
        rows.into_iter(),
    )?)
}
