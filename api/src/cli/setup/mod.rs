//! `embercell setup`. Each step does nothing if its result is already there.

mod config_file;
mod packages;
mod progress;
mod runtimes;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use embercell_images::base;
use embercell_vmm_manager::assets;
use embercell_vmm_manager::assets::kernel::{self, Kernel};
use embercell_vmm_manager::catalog::Catalog;
use embercell_vmm_manager::config::Config;
use embercell_vmm_manager::host;
use embercell_vmm_manager::record::Runtime;
use embercell_vmm_manager::task::StartError;

use self::packages::Packages;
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
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Firecracker,
    Runsc,
    Kernel,
    Image,
}

pub async fn run(args: Args) -> Result<()> {
    if args.untrusted_runtime.is_some() || args.allow_outdated_runtime {
        host::check_root()?;
        config_file::record(&args.config.path(), args.untrusted_runtime, args.allow_outdated_runtime)?;
    }
    let config = args.config.load()?;
    let everything = args.only.is_empty();
    let is_needed = |part| match part {
        Part::Firecracker => args.firecracker.is_some() || config.tiers.uses(Runtime::Firecracker),
        Part::Kernel => args.kernel_source.is_some() || config.tiers.uses(Runtime::Firecracker),
        Part::Runsc => args.runsc.is_some() || config.tiers.uses(Runtime::Gvisor),
        Part::Image => true,
    };
    let wanted = |part| if everything { is_needed(part) } else { args.only.contains(&part) };
    // All that can fail quickly comes before the long builds.
    if everything {
        host::check(&config).map_err(StartError::from)?;
    }
    host::check_root()?;
    for path in args.firecracker.iter().chain(&args.runsc).chain(&args.kernel_source) {
        path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    }
    let mut packages = Packages::new(&config.assets_dir);
    if wanted(Part::Firecracker) {
        runtimes::install_firecracker(&config, args.firecracker.as_deref()).await?;
    }
    if wanted(Part::Runsc) {
        runtimes::install_runsc(&config, args.runsc.as_deref(), args.only == [Part::Runsc], &mut packages)
            .await?;
    }
    if everything {
        for (tier, runtime) in config.tiers.enabled().filter(|(_, runtime)| *runtime == Runtime::Gvisor) {
            assets::check(&config, tier, runtime)?;
        }
        packages.install(&["e2fsprogs"])?;
    }
    if wanted(Part::Image) {
        build_image(&config, &mut packages)?;
    }
    if wanted(Part::Kernel) {
        build_kernel(&config, args.kernel_source.as_deref(), &mut packages)?;
    }
    if everything {
        let step = Step::start("Running a sandbox in each tier", &config.assets_dir);
        local::with_service(&config, async |service| Ok(service.prove().await?)).await?;
        step.finish();
        eprintln!("Ready. Try: embercell run --local -- python3 -c 'print(6*7)'");
    }
    Ok(())
}

fn build_image(config: &Config, packages: &mut Packages) -> Result<()> {
    let catalog = Catalog::new(&config.assets_dir);
    if catalog.has_current_base()? {
        eprintln!("The base image is up to date.");
        return Ok(());
    }
    packages.refresh()?;
    packages.install(base::RECIPE.packages)?;
    Step::around("Building the base image (a few minutes)", &config.assets_dir, |run| {
        catalog.build_base(run)
    })?;
    Ok(())
}

fn build_kernel(config: &Config, source: Option<&Path>, packages: &mut Packages) -> Result<()> {
    let assets = &config.assets_dir;
    if Kernel::installed(assets)?.map(|kernel| kernel.is_up_to_date(source)).transpose()? == Some(true) {
        eprintln!("The guest kernel is up to date.");
        return Ok(());
    }
    if source.is_none() {
        packages.refresh()?;
    }
    packages.install(kernel::RECIPE.packages)?;
    let title = "Building the guest kernel (about 12 minutes, divided by your cores)";
    Step::around(title, assets, |run| Kernel::build(assets, source, run))?;
    Ok(())
}
