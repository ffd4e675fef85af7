//! `embercell verify`. It needs no server and no config.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use embercell_images::file_hash;
use embercell_types::receipt::Envelope;
use embercell_vmm_manager::receipt::{ARTIFACT_PREFIX, Invalid, PublicKey, Statement};
use serde_json::Value;

use super::table;

/// Larger than a receipt for the largest request with the most artifacts.
const MAX_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// As `embercell tasks receipt` printed it, or - for standard input
    receipt: PathBuf,
    /// The public key, or a fleet's keys, as `embercell tasks receipt-key` printed them
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Check that this file is the task's standard output
    #[arg(long, value_name = "FILE")]
    stdout: Option<PathBuf>,
    /// Check that this file is the task's standard error
    #[arg(long, value_name = "FILE")]
    stderr: Option<PathBuf>,
    /// Check that this folder has each artifact, as `embercell tasks download` saves them
    #[arg(long, value_name = "FOLDER")]
    artifacts: Option<PathBuf>,
    /// Print the whole statement
    #[arg(long)]
    json: bool,
}

fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    let source = if path == "-" { Path::new("/dev/stdin") } else { path };
    let read = File::open(source).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn open<'a>(keys: &'a [PublicKey], envelope: &Envelope) -> Result<(&'a PublicKey, Statement)> {
    for key in keys {
        match key.open(envelope) {
            Err(Invalid::Signature(_)) if keys.len() > 1 => {}
            opened => return Ok((key, opened?)),
        }
    }
    bail!("it has no valid signature by any of the {} keys", keys.len())
}

pub fn run(args: &Args) -> Result<()> {
    let keys =
        PublicKey::all_from_pem(&read(&args.key)?).map_err(|why| anyhow!("{}: {why}", args.key.display()))?;
    let envelope: Envelope =
        serde_json::from_str(&read(&args.receipt)?).context("the receipt is no DSSE envelope")?;
    let (key, statement) = open(&keys, &envelope).context("the receipt is not valid")?;
    let mut checked = 0;
    for subject in &statement.subject {
        let file = match (subject.name.as_str(), subject.name.strip_prefix(ARTIFACT_PREFIX)) {
            (_, Some(path)) => {
                args.artifacts.as_ref().map(|folder| folder.join(path.trim_start_matches('/')))
            }
            ("stdout", _) => args.stdout.clone(),
            ("stderr", _) => args.stderr.clone(),
            _ => None,
        };
        if let Some(file) = file {
            let is_same = subject.digest.get("sha256") == Some(&file_hash::of_file(&file)?);
            ensure!(is_same, "{} is not what the receipt has as {}", file.display(), subject.name);
            checked += 1;
        }
    }
    Ok(if args.json { table::print_json(&statement) } else { summarize(&statement, key, checked) }?)
}

fn summarize(statement: &Statement, key: &PublicKey, checked: usize) -> std::io::Result<()> {
    let at = |pointer: &str| match statement.predicate.pointer(pointer) {
        Some(Value::String(text)) => text.clone(),
        value => table::or_dash(value.filter(|value| !value.is_null())),
    };
    let rows = [
        ("signed by", key.id()),
        ("files checked", format!("{checked} of {}", statement.subject.len())),
        ("task", at("/task/id")),
        ("owner", format!("{}/{}", at("/task/tenant"), at("/task/owner"))),
        ("command", at("/requested/command")),
        ("image", at("/observed/image_digest")),
        (
            "isolation",
            format!(
                "tier {}, {} {}",
                at("/observed/tier"),
                at("/observed/runtime"),
                at("/observed/versions/runtime")
            ),
        ),
        ("ended", format!("{}, at {}", at("/task/state"), at("/observed/ended_at"))),
        ("exit, says the guest", at("/reported/exit_code")),
    ];
    table::print(rows.map(|(name, value)| [name.to_owned(), value]), 2000)
}
