//! `embercell bench`. `docs/performance.md` explains each figure.

mod cases;
mod machine;
mod report;
mod sandboxes;
mod server;

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use embercell_runtime::doctor;
use embercell_sys::files::make_private_folder;
use embercell_types::record::Runtime;
use embercell_vmm_manager::error::StartError;

use self::cases::Cases;
use self::machine::Machine;
use self::report::{Report, RuntimeReport};
use self::server::{Setup, WARM};
use super::options::ConfigFile;
use super::{serve, table};
use crate::local;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Measure only this one: firecracker or gvisor [default: each that a tier has]
    #[arg(long)]
    runtime: Option<Runtime>,
    #[command(flatten)]
    scale: Scale,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::Args)]
struct Scale {
    /// Tasks in each case; a tenth as many start cold
    #[arg(long, value_name = "N", default_value = "100", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    samples: u32,
    /// Tasks that arrive at once
    #[arg(long, value_name = "N", default_value = "100", value_parser = clap::value_parser!(u32).range(1..=4000))]
    burst: u32,
    /// Members of the large pool; the usual one has a tenth as many
    #[arg(long, value_name = "N", default_value = "100", value_parser = clap::value_parser!(u32).range(2..=4000))]
    idle: u32,
}

pub async fn run(args: Args) -> Result<()> {
    let config = args.config.load()?;
    doctor::check_host(&config).map_err(StartError::from)?;
    let mut tiers: Vec<_> = config.tiers.enabled().collect();
    tiers.dedup_by_key(|(_, runtime)| *runtime);
    tiers.retain(|(_, runtime)| args.runtime.is_none_or(|only| only == *runtime));
    ensure!(!tiers.is_empty(), "no tier in the config has that runtime");
    serve::raise_descriptor_limit()?;

    let folder = config.state_dir.join("bench");
    make_private_folder(&folder)?;
    let lock = File::open(&folder)?;
    lock.try_lock().context("another benchmark is running")?;
    let mut report = Report { machine: Machine::describe(), runtimes: Vec::new() };
    let measuring = async {
        for (tier, runtime) in tiers {
            let setup = Setup::new(&config, &args.config.path(), &folder, tier)?;
            report.runtimes.push(measure(&setup, runtime, args.scale).await?);
        }
        anyhow::Ok(())
    };
    let outcome = measuring.await;
    let _ = fs::remove_dir(&folder);
    outcome?;
    Ok(if args.json { table::print_json(&report) } else { report.print() }?)
}

/// Measures one runtime, and cleans up even if it is interrupted.
async fn measure(setup: &Setup, runtime: Runtime, scale: Scale) -> Result<RuntimeReport> {
    let mut server = None;
    let outcome = local::with_daemon(&setup.config, async |daemon| {
        Cases { setup, baseline: daemon.prover.baseline(setup.task(WARM))?, runtime, scale }
            .measure(&mut server)
            .await
    })
    .await;
    let stopped = match server {
        Some(server) => server.stop().await,
        None => Ok(()),
    };
    setup.clear().await?;
    stopped.and(outcome)
}
