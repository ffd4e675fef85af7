//! The command line. `docs/cli.md` describes it.

mod admin;
mod audit;
mod backup;
mod bench;
mod copy_in;
mod doctor;
mod download;
mod egress;
mod exit_code;
mod images;
mod import_bars;
mod keys;
mod ledger;
mod options;
mod pages;
mod run;
mod sandboxes;
mod secrets;
mod serve;
mod setup;
mod stdin;
mod table;
mod tasks;
mod tenants;
mod usage;
mod verify;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use embercell_vmm_manager::task::StartError;
use embercell_vmm_manager::util::printable;
use tracing::Level;

/// What runs a command leaves the low codes to the command.
const RUN_FAILED: u8 = 125;
/// As `sysexits.h` has it. Scripts can tell from it that a runtime does not work here.
const HOST_UNFIT: u8 = 69;
const USAGE: u8 = 2;
const BROKEN_PIPE: u8 = 128 + 13;

/// Runs untrusted code in Firecracker microVMs and under gVisor.
#[derive(Parser)]
#[command(name = "embercell", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Prepare this host: the runtimes, the guest kernel and the base image
    Setup(setup::Args),
    /// Prove each tier, and check how well this host is hardened
    Doctor(doctor::Args),
    /// Serve the HTTP API
    Serve(serve::Args),
    /// Run a command in a fresh sandbox
    Run(Box<run::Args>),
    /// List, inspect, cancel and delete tasks
    Tasks(tasks::Args),
    /// Start, use, pause and fork sandboxes that run many commands
    Sandboxes(Box<sandboxes::Args>),
    /// Import, build, list and remove images
    Images(Box<images::Args>),
    /// Manage API keys
    Keys(keys::Args),
    /// Manage tenants and their quotas
    Tenants(tenants::Args),
    /// Manage secrets that tasks can use and cannot read
    Secrets(secrets::Args),
    /// Explain what sandboxes may reach
    Egress(egress::Args),
    /// Read, export and check the audit log
    Audit(audit::Args),
    /// Check a task's receipt, offline
    Verify(verify::Args),
    /// Copy this host's state to a new folder, while the server runs
    Backup(backup::Args),
    /// Measure how soon results come back on this host, and what idle sandboxes cost
    Bench(bench::Args),
}

pub fn main() -> ExitCode {
    let words = Vec::from_iter(std::env::args_os().skip(1).take(2));
    let is_run = match &words[..] {
        [group, verb] if group == "sandboxes" => ["exec", "shell", "attach"].iter().any(|name| verb == name),
        words => words.first().is_some_and(|word| word == "run"),
    };
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if !error.use_stderr() {
                0
            } else if is_run {
                RUN_FAILED
            } else {
                USAGE
            });
        }
    };
    ExitCode::from(execute(command).unwrap_or_else(|error| {
        if is_broken_pipe(&error) {
            return BROKEN_PIPE;
        }
        // A message may quote an image or a registry.
        let lines: Vec<_> = with_causes(&error).lines().map(|line| printable(line, usize::MAX)).collect();
        eprintln!("embercell: {}", lines.join("\n"));
        match error.downcast_ref() {
            _ if is_run => RUN_FAILED,
            Some(StartError::Host(_) | StartError::Unproven { .. } | StartError::Gateway(_)) => HOST_UNFIT,
            _ => 1,
        }
    }))
}

/// Whoever read our output has gone, as `head` does.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn execute(command: Command) -> Result<u8> {
    let usual_level = if matches!(command, Command::Serve(_)) { Level::INFO } else { Level::ERROR };
    let level = std::env::var("EMBERCELL_LOG").map_or(Ok(usual_level), |name| name.parse());
    let level = level.map_err(|error| anyhow::anyhow!("EMBERCELL_LOG: {error}"))?;
    tracing_subscriber::fmt().with_max_level(level).with_target(false).with_writer(io::stderr).init();

    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run(args) => return run::run(*args).await,
            Command::Sandboxes(args) => return sandboxes::run(*args).await,
            Command::Images(args) => return images::run(*args).await,
            Command::Egress(args) => return egress::run(args).await,
            Command::Setup(args) => setup::run(args).await,
            Command::Serve(args) => serve::run(args).await,
            Command::Tasks(args) => tasks::run(args).await,
            Command::Keys(args) => keys::run(args).await,
            Command::Tenants(args) => tenants::run(args).await,
            Command::Secrets(args) => secrets::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Audit(args) => audit::run(args).await,
            Command::Verify(args) => verify::run(&args),
            Command::Backup(args) => backup::run(args).await,
            Command::Bench(args) => bench::run(args).await,
        }
        .map(|()| 0)
    });
    // A read of standard input cannot be interrupted, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Some errors quote their cause themselves, and it is said only once.
fn with_causes(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |said, cause| if said.ends_with(&cause) { said } else { format!("{said}: {cause}") },
    )
}
