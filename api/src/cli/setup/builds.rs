//! Builds the base image and the guest kernel.

use std::path::Path;

use anyhow::Result;
use embercell_images::base;
use embercell_images::catalog::{Base, Catalog};
use embercell_runtime::assets::kernel::{self, Kernel};

use super::packages::Packages;
use super::progress::Step;

/// With `refresh`, an existing image is built again, from today's packages.
pub fn image(assets: &Path, refresh: bool, packages: &mut Packages) -> Result<()> {
    let catalog = Catalog::new(assets);
    let current = match catalog.base()? {
        Base::Imported => {
            eprintln!("The base image is one that you imported, and stays.");
            return Ok(());
        }
        Base::Current(_) if !refresh => {
            eprintln!("The base image is installed.");
            return Ok(());
        }
        Base::Current(image) => Some(image),
        Base::NeedsBuild => None,
    };
    packages.refresh()?;
    packages.install(base::RECIPE.packages)?;
    let build = |run: &dyn Fn(&mut _) -> _| base::build(&catalog.image_store, run, current.as_ref());
    match Step::around("Building the base image (a minute or two)", assets, build)? {
        Some(image) => catalog.put_base(&image)?,
        None => eprintln!("Its packages have had no update, so the base image stays."),
    }
    Ok(())
}

/// With `refresh`, the distribution's source is fetched again, and built if it has changed.
pub fn kernel(assets: &Path, source: Option<&Path>, refresh: bool, packages: &mut Packages) -> Result<()> {
    let current = Kernel::installed(assets)?;
    if let Some(current) = &current
        && current.is_up_to_date(source)?
    {
        if !refresh || source.is_some() {
            eprintln!("The guest kernel is installed.");
            return Ok(());
        }
        if current.has_own_source() {
            eprintln!(
                "The guest kernel is from a source of your own, and stays. Name a newer one with --kernel-source."
            );
            return Ok(());
        }
    }
    if source.is_none() {
        packages.refresh()?;
    }
    packages.install(kernel::RECIPE.packages)?;
    let title = "Building the guest kernel (about 12 minutes, divided by your cores)";
    let built = Step::around(title, assets, |run| Kernel::build(assets, source, run))?;
    match current.map(|current| current.id() == built.id()) {
        Some(true) => eprintln!("Its source has had no update, so the guest kernel stays."),
        Some(false) => eprintln!("A server that is running takes the new kernel when it is restarted."),
        None => {}
    }
    Ok(())
}
