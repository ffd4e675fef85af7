//! Imports straight into this host's catalog, with no server, and reads a local file or folder without an upload.

use std::time::Duration;

use anyhow::{Context, Result};
use embercell_policy::config::Config;
use embercell_policy::{Caller, ImportPlan};
use embercell_store::Store;
use embercell_sys::host;
use embercell_types::request::Object;
use embercell_vmm_manager::images::{Assembled, ImageService, Material, Pruner};

use super::source::Source;
use super::{Outcome, args, docker_config};
use crate::cli::copy_in::rereadable;
use crate::cli::import_bars::{ImportBars, POLL_SECONDS};
use crate::signals::StopSignals;

pub async fn import(config: &Config, args: &args::Import, signals: &mut StopSignals) -> Result<Outcome> {
    let store = Store::named_by(config).await?;
    let outcome =
        import_into(&ImageService::open(config, store.clone(), &config.state_dir)?, args, signals).await;
    store.close().await;
    outcome
}

async fn import_into(
    images: &ImageService,
    args: &args::Import,
    signals: &mut StopSignals,
) -> Result<Outcome> {
    host::check_root()?;
    let outcome = tokio::select! {
        outcome = carry_out(images, args) => outcome,
        code = signals.next() => Ok(Outcome::Stopped(code)),
    };
    images.close().await;
    // Frees the image that was replaced, or the new one if a signal came before it was named.
    let collected = Pruner(images).collect_catalog().await;
    outcome.and_then(|outcome| Ok(collected.map(|_| outcome)?))
}

async fn carry_out(images: &ImageService, args: &args::Import) -> Result<Outcome> {
    let mut request = args.request(true)?;
    let caller = Caller::host();
    let rules = images.registries();
    let material = match Source::parse(&args.source)? {
        Source::Registry(reference) => {
            if rules.hosts.get(&reference.registry).is_none_or(|host| !host.has_credentials()) {
                request.credentials = docker_config::credentials(&reference.registry).await.map(Object);
            }
            request.reference = Some(reference.to_string());
            Material::None
        }
        Source::Path { path, tag } => {
            request.tag = tag;
            let open = move || {
                if path.is_dir() { Ok(Material::Folder(path)) } else { rereadable(&path).map(Material::File) }
            };
            tokio::task::spawn_blocking(open)
                .await?
                .with_context(|| format!("cannot read {}", args.source))?
        }
    };
    let plan = ImportPlan::admit(request, !matches!(material, Material::None), &caller, rules)?;
    let progress = images.import_progress(None, Default::default());
    let mut bars = ImportBars::new(true);
    let show = async {
        let mut ticks = tokio::time::interval(Duration::from_secs_f64(POLL_SECONDS));
        loop {
            ticks.tick().await;
            bars.show(progress.current());
        }
    };
    let Assembled { named, image } = tokio::select! {
        assembled = images.assemble(&caller, &plan, material, &progress) => assembled?,
        never = show => never,
    };
    images.put_name(&caller, &named, &image).await?;
    Ok(Outcome::Imported(Box::new(named)))
}
