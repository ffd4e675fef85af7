//! `embercell setup`. Each step does nothing if its result is already there.

mod firecracker;
mod packages;
mod progress;

use std::path::PathBuf;

use anyhow::{Context, Result};
use embercell_images::{Catalog, base};
use embercell_vmm_manager::assets::kernel::{self, Kernel};
use embercell_vmm_manager::config::Config;
use embercell_vmm_manager::host;
use embercell_vmm_manager::task::StartError;

use self::packages::Packages;
use self::progress::Step;
use super::options::ConfigFile;
use super::signals::StopSignals;
use crate::local;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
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
    Kernel,
    Image,
}

pub async fn run(args: Args) -> Result<()> {
    let config = args.config.load()?;
    let everything = args.only.is_empty();
    let wanted = |part| everything || args.only.contains(&part);
    // All that can fail quickly comes before the long builds.
    if everything {
        host::check_for_microvms(&config.state_dir).map_err(StartError::from)?;
    }
    host::check_root()?;
    for path in args.firecracker.iter().chain(&args.kernel_source) {
        path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    }
    let mut packages = Packages::new(&config.assets_dir);
    if wanted(Part::Firecracker) {
        firecracker::install(&config, args.firecracker.as_deref()).await?;
    }
    if everything {
        packages.install(&["e2fsprogs"])?;
    }
    if wanted(Part::Image) {
        build_image(&config, &mut packages)?;
    }
    if wanted(Part::Kernel) {
        build_kernel(&config, args.kernel_source, &mut packages)?;
    }
    if everything {
        prove(&config).await?;
        eprintln!("Ready. Try: embercell run --local -- python3 -c 'print(6*7)'");
    }
    Ok(())
}

fn build_image(config: &Config, packages: &mut Packages) -> Result<()> {
    let catalog = Catalog::new(&config.assets_dir);
    if base::current(&catalog)?.is_some() {
        eprintln!("The base image is up to date.");
        return Ok(());
    }
    packages.refresh()?;
    packages.install(base::RECIPE.packages)?;
    let step = Step::start("Building the base image (a few minutes)", &config.assets_dir);
    base::build(&catalog, &|command| step.run(command))?;
    step.finish();
    Ok(())
}

fn build_kernel(config: &Config, source: Option<PathBuf>, packages: &mut Packages) -> Result<()> {
    let (assets, source) = (&config.assets_dir, source.as_deref());
    if Kernel::installed(assets)?.map(|kernel| kernel.is_up_to_date(source)).transpose()? == Some(true) {
        eprintln!("The guest kernel is up to date.");
        return Ok(());
    }
    if source.is_none() {
        packages.refresh()?;
    }
    packages.install(kernel::RECIPE.packages)?;
    let step = Step::start("Building the guest kernel (about 15 minutes, divided by your cores)", assets);
    Kernel::build(assets, source, &|command| step.run(command))?;
    step.finish();
    Ok(())
}

async fn prove(config: &Config) -> Result<()> {
    let mut signals = StopSignals::catch()?;
    let step = Step::start("Booting a microVM", &config.assets_dir);
    let service = local::open(config).await?;
    let outcome = tokio::select! {
        outcome = service.prove() => outcome.map_err(anyhow::Error::from),
        _ = signals.next() => Err(anyhow::anyhow!("interrupted")),
    };
    service.close().await;
    outcome.map(|()| step.finish())
}
