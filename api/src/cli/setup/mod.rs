//! `embercell setup`. Each step does nothing if its result is already there.

mod builds;
mod bundle;
mod config_file;
mod packages;
mod part;
mod progress;
mod removal;
mod runtimes;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use embercell_policy::config::Config;
use embercell_runtime::{assets, doctor};
use embercell_sys::host;
use embercell_types::record::Runtime;
use embercell_vmm_manager::error::StartError;

use self::packages::Packages;
use self::part::Part;
use self::progress::Step;
use super::options::ConfigFile;
use crate::local;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Write this runtime, firecracker or gvisor, into the config for the untrusted tier; gvisor needs no KVM
    #[arg(long, value_name = "RUNTIME")]
    untrusted_runtime: Option<Runtime>,
    /// Write allow_outdated_runtime = true into the config
    #[arg(long)]
    allow_outdated_runtime: bool,
    /// Install this runsc, with the gvisor-bin folder beside it
    #[arg(long, value_name = "PATH")]
    runsc: Option<PathBuf>,
    /// Install this release archive, or the programs in this folder, in place of the pinned download
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// Build the guest kernel from this tarball, in place of the distribution's source
    #[arg(long, value_name = "TARBALL")]
    kernel_source: Option<PathBuf>,
    /// Make just these parts, and boot nothing; this needs no KVM
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    only: Vec<Part>,
    /// Take security updates: build the base image and the guest kernel again, where their sources have changed
    #[arg(long)]
    refresh: bool,
    /// Boot nothing, and write the parts into one file, for a host with no network
    #[arg(long, value_name = "FILE")]
    make_bundle: Option<PathBuf>,
    /// Install from such a file, and fetch nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = BUILD_FLAGS)]
    bundle: Option<PathBuf>,
    /// Undo the setup; the server must be stopped
    #[arg(long, value_name = "WHAT", conflicts_with_all = BUILD_FLAGS)]
    #[arg(conflicts_with_all = ["bundle", "untrusted_runtime", "allow_outdated_runtime"])]
    remove: Option<removal::Extent>,
    /// Remove everything without asking
    #[arg(long, requires = "remove")]
    yes: bool,
}

const BUILD_FLAGS: [&str; 6] = ["runsc", "firecracker", "kernel_source", "only", "refresh", "make_bundle"];

impl Args {
    fn wanted(&self, config: &Config) -> Vec<Part> {
        let is_needed = |part: &Part| match part {
            _ if !self.only.is_empty() => self.only.contains(part),
            Part::Firecracker => self.firecracker.is_some() || config.tiers.uses(Runtime::Firecracker),
            Part::Kernel => self.kernel_source.is_some() || config.tiers.uses(Runtime::Firecracker),
            Part::Runsc => self.runsc.is_some() || config.tiers.uses(Runtime::Gvisor),
            Part::Image => true,
        };
        Part::value_variants().iter().copied().filter(is_needed).collect()
    }

    fn is_for_this_host(&self) -> bool {
        self.only.is_empty() && self.make_bundle.is_none()
    }
}

pub async fn run(args: Args) -> Result<()> {
    if args.untrusted_runtime.is_some() || args.allow_outdated_runtime {
        host::check_root()?;
        config_file::record(&args.config.path(), args.untrusted_runtime, args.allow_outdated_runtime)?;
    }
    let config = args.config.load()?;
    if let Some(extent) = args.remove {
        return removal::run(&config, extent, args.yes).await;
    }
    // All that can fail quickly comes before the long builds.
    if args.is_for_this_host() {
        doctor::check_host(&config).map_err(StartError::from)?;
    }
    host::check_root()?;
    for path in [&args.firecracker, &args.runsc, &args.kernel_source, &args.bundle].into_iter().flatten() {
        path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    }
    if let Some(target) = &args.make_bundle {
        let folder = std::path::absolute(target)?.with_file_name("");
        folder.metadata().with_context(|| format!("cannot write in {}", folder.display()))?;
    }
    let wanted = args.wanted(&config);
    let mut packages = Packages::new(&config.assets_dir);
    match &args.bundle {
        Some(source) => bundle::install(&config, &wanted, source)?,
        None => make(&args, &config, &wanted, &mut packages).await?,
    }
    if let Some(target) = &args.make_bundle {
        bundle::make(&config, &wanted, target)?;
    }
    if args.is_for_this_host() {
        packages.install(&["e2fsprogs"])?;
        let step = Step::start("Running a sandbox in each tier", &config.assets_dir);
        local::with_daemon(&config, async |daemon| Ok(daemon.prover.prove().await?)).await?;
        step.finish();
        eprintln!("Ready. Try: sudo embercell run --local -- python3 -c 'print(6*7)'");
    }
    Ok(())
}

async fn make(args: &Args, config: &Config, wanted: &[Part], packages: &mut Packages<'_>) -> Result<()> {
    if wanted.contains(&Part::Firecracker) {
        runtimes::install_firecracker(config, args.firecracker.as_deref(), args.refresh).await?;
    }
    if wanted.contains(&Part::Runsc) {
        let upgrade = args.refresh || args.only == [Part::Runsc];
        runtimes::install_runsc(config, args.runsc.as_deref(), upgrade, packages).await?;
    }
    if args.is_for_this_host() {
        for (tier, runtime) in config.tiers.enabled().filter(|(_, runtime)| *runtime == Runtime::Gvisor) {
            assets::check(config, tier, runtime)?;
        }
    }
    if wanted.contains(&Part::Image) {
        builds::image(&config.assets_dir, args.refresh, packages)?;
    }
    if wanted.contains(&Part::Kernel) {
        builds::kernel(&config.assets_dir, args.kernel_source.as_deref(), args.refresh, packages)?;
    }
    Ok(())
}
