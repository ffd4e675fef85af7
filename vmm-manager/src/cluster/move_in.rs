//! Carries all that a single host has stored into a fleet, whose node it then is.

use std::io;

use embercell_images::catalog::image_in;
use embercell_policy::Caller;
use embercell_policy::config::Config;
use embercell_store::bucket::Bucket;
use embercell_store::{Filter, Store};
use embercell_sys::state_lock::StateLock;
use embercell_types::sandbox::SandboxState;

use super::blobs::Blobs;
use super::fleet::check_bucket;
use super::images::SharedImages;
use crate::error::{Error, StartError};
use crate::folders::Folders;

const PAGE: u32 = 1000;

/// It can be run again after any failure. The host's own database is only renamed, as the last step.
pub async fn move_in(config: &Config) -> Result<(), StartError> {
    let state_dir = &config.state_dir;
    let refused = |why: &str| Err(io::Error::other(why).into());
    let Some(url) = &config.object_store_url else {
        return refused("set database_url and object_store_url first");
    };
    if !Store::exists(state_dir) {
        return refused("state_dir has no database of its own, so there is nothing to move");
    }
    let _lock = StateLock::take(state_dir)?.ok_or_else(|| StartError::InUse(state_dir.clone()))?;
    let own = Store::open(state_dir).await?;
    let sandboxes = own.sandboxes().unfinished().await?;
    if !own.tasks().unfinished().await?.is_empty()
        || sandboxes.iter().any(|(one, _)| one.state != SandboxState::Paused)
    {
        return refused(
            "this host has unfinished tasks, or sandboxes that are not paused; start it as it was, and let them end",
        );
    }
    let fleet = own.open_fleet_of(config).await?;
    check_bucket(url, &fleet).await?;
    if let Some(name) = shared_tenant(&own, &fleet).await? {
        return refused(&format!("the fleet has a tenant called {name} already, and so has this host"));
    }
    if !fleet.has_copy_of(&own).await? {
        copy_files(config, &own, &fleet, Bucket::open(url, config.fleet.lease())?).await?;
        fleet.copy_from(&own).await?;
    }
    fleet.close().await;
    Ok(own.set_aside(state_dir).await?)
}

/// A tenant name that both databases have. A tenant that an earlier run copied has the same `created_at` in both,
/// and does not count.
async fn shared_tenant(own: &Store, fleet: &Store) -> Result<Option<String>, Error> {
    for tenant in own.tenants().list(None, None, u32::MAX).await? {
        if fleet.tenants().get(&tenant.name).await?.is_some_and(|other| other.created_at != tenant.created_at)
        {
            return Ok(Some(tenant.name));
        }
    }
    Ok(None)
}

async fn copy_files(config: &Config, own: &Store, fleet: &Store, bucket: Bucket) -> Result<(), Error> {
    let blobs = Blobs::new(fleet.clone(), Folders::open(&config.state_dir)?, Some(bucket));
    let host = Caller::host();
    let mut before = None;
    loop {
        let page = own.tasks().ids(host.scope(), &Filter::default(), before, PAGE).await?;
        let Some((last, _)) = page.last() else { break };
        before = Some(*last);
        for (id, _) in page {
            let Some(task) = own.tasks().get(host.scope(), id).await? else { continue };
            blobs.put_results(&task).await?;
        }
    }
    for id in own.uploads().ids(None).await? {
        blobs.put_upload(id).await?;
    }
    let images = SharedImages::open(config, fleet.clone(), &config.state_dir)?;
    for digest in own.images().digests().await? {
        if let Some(image) = image_in(images.image_store(), &digest)? {
            images.share(&image).await?;
        }
    }
    Ok(())
}
