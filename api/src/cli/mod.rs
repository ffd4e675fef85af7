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
mod failure;
mod images;
mod import_bars;
mod keys;
mod ledger;
mod manual;
mod mcp;
mod nodes;
mod options;
mod pages;
mod run;
mod sandboxes;
mod secrets;
mod serve;
mod setup;
mod sharing;
mod stdin;
mod table;
mod tasks;
mod tenants;
mod usage;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use embercell_policy::config::LogFormat;
use tracing::Level;

use self::failure::RUN_FAILED;
use crate::logging;

const USAGE: u8 = 2;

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
    /// Give an MCP client a sandbox, over standard input and output
    Mcp(Box<mcp::Args>),
    /// Import, build, list and remove images
    Images(Box<images::Args>),
    /// Manage API keys
    Keys(keys::Args),
    /// Manage tenants and their quotas
    Tenants(tenants::Args),
    /// Manage secrets that tasks can use and cannot read
    Secrets(secrets::Args),
    /// List and drain a fleet's nodes
    Nodes(nodes::Args),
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
    /// Print the script that completes commands in a shell
    Completions(manual::Completions),
    /// Write a man page for each command
    ManPages(manual::Pages),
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
    ExitCode::from(execute(command).unwrap_or_else(|error| failure::report(&error, is_run)))
}

fn execute(command: Command) -> Result<u8> {
    // A server's config says how it logs.
    if !matches!(command, Command::Serve(_)) {
        logging::begin(Level::ERROR, LogFormat::Text)?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run(args) => return run::run(*args).await,
            Command::Sandboxes(args) => return sandboxes::run(*args).await,
            Command::Images(args) => return images::run(*args).await,
            Command::Egress(args) => return egress::run(args).await,
            Command::Setup(args) => setup::run(args).await,
            Command::Serve(args) => return serve::run(args).await,
            Command::Mcp(args) => mcp::run(*args).await,
            Command::Tasks(args) => tasks::run(args).await,
            Command::Keys(args) => keys::run(args).await,
            Command::Tenants(args) => tenants::run(args).await,
            Command::Nodes(args) => nodes::run(args).await,
            Command::Secrets(args) => secrets::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Audit(args) => audit::run(args).await,
            Command::Verify(args) => verify::run(&args),
            Command::Backup(args) => backup::run(args).await,
            Command::Bench(args) => bench::run(args).await,
            Command::Completions(args) => manual::complete(Cli::command(), &args),
            Command::ManPages(args) => manual::write_pages(Cli::command(), &args),
        }
        .map(|()| 0)
    });
    // A read of standard input cannot be interrupted, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
