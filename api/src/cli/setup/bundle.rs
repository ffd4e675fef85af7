//! `embercell setup --make-bundle` and `--bundle`.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use embercell_images::catalog::{Base, Catalog};
use embercell_images::file_hash;
use embercell_policy::config::Config;
use embercell_runtime::assets::bundle::{self, Parts};
use embercell_runtime::assets::kernel::Kernel;
use embercell_runtime::assets::{firecracker, gvisor};
use embercell_types::image::BASE_NAME;

use super::part::Part;
use super::progress::Step;

pub fn make(config: &Config, wanted: &[Part], target: &Path) -> Result<()> {
    let assets = &config.assets_dir;
    let mut parts = Parts::default();
    let catalog = Catalog::new(assets);
    for part in wanted {
        match part {
            Part::Firecracker => parts.firecracker = firecracker::Release::installed(assets)?,
            Part::Runsc => parts.gvisor = gvisor::Release::installed(assets)?,
            Part::Kernel => parts.kernel = Kernel::installed(assets)?,
            Part::Image => match catalog.base()? {
                Base::Current(image) => parts.base = Some(image),
                _ => bail!("a base that you imported cannot go in a bundle; leave it out with --only"),
            },
        }
    }
    Step::around("Writing the bundle", assets, |run| {
        bundle::write(&parts, &catalog.image_store, target, run)
    })?;
    println!("{}  {}", file_hash::of_file(target)?, target.display());
    Ok(())
}

/// Each wanted part must be in it, or installed already. Nothing is fetched or built.
pub fn install(config: &Config, wanted: &[Part], source: &Path) -> Result<()> {
    let assets = &config.assets_dir;
    let catalog = Catalog::new(&config.assets_dir);
    let parts = Step::around("Installing from the bundle", assets, |run| {
        bundle::install(source, assets, &catalog.image_store, config.allow_outdated_runtime, run)
    })?;
    match (parts.base, catalog.base()?) {
        (Some(_), Base::Imported) => eprintln!("The base image is one that you imported, and stays."),
        (Some(image), _) => catalog.put_base(&image)?,
        (None, _) => {}
    }
    for part in wanted {
        let is_there = match part {
            Part::Firecracker => firecracker::Release::installed(assets)?.is_some(),
            Part::Runsc => gvisor::Release::installed(assets)?.is_some(),
            Part::Kernel => Kernel::installed(assets)?.is_some(),
            Part::Image => catalog.open(BASE_NAME)?.is_some(),
        };
        ensure!(is_there, "this host's config needs the part `{part}`, which the bundle lacks");
    }
    Ok(())
}
