//! What the running service adds to the library: its pools, its quotas and its housekeeping.

use std::sync::Arc;

use embercell_images::Image;
use embercell_policy::Caller;
use embercell_sys::threads::lock;
use embercell_types::image::Pruned;

use super::quotas::Allowance;
use super::{Error, Service};
use crate::library::{ImageScope, ImageService};

impl Service {
    pub fn library(&self) -> Arc<ImageService> {
        Arc::clone(&lock(&self.library))
    }

    pub async fn remove_image(
        &self,
        caller: &Caller,
        image_scope: &ImageScope,
        name: &str,
    ) -> Result<(), Error> {
        self.pools.forget(&self.library().remove(caller, image_scope, name).await?.digest);
        self.collect_images().await;
        Ok(())
    }

    pub async fn prune_images(&self, caller: &Caller, image_scope: &ImageScope) -> Result<Pruned, Error> {
        let removed = self.library().forget_pulled(caller, image_scope).await?;
        removed.iter().for_each(|named| self.pools.forget(&named.digest));
        self.library().finish_pruning(caller, removed).await
    }

    /// What is still held goes at a later call.
    pub(super) async fn collect_images(&self) {
        let mut outcome = self.library().collect_tenants().await;
        // A private service does not know the tasks that wait for a stopped daemon.
        if outcome.is_ok() && self.ephemeral.is_none() {
            outcome = self.library().collect_catalog().await;
        }
        if let Err(error) = outcome {
            tracing::error!(%error, "cannot collect images");
        }
    }

    /// Keep it until the image is on record. One that the tenant has under another name is free.
    pub(super) async fn charge_for(
        &self,
        tenant: &str,
        image: &Image,
        freed_bytes: u64,
    ) -> Result<Option<Allowance>, Error> {
        if self.library().has(tenant, None, image.digest()).await? {
            return Ok(None);
        }
        let mut allowance = self.allowance(tenant, self.quotas_of_tenant(tenant).await?).await?;
        allowance.take(image.stored_bytes().saturating_sub(freed_bytes)).map(|()| Some(allowance))
    }
}
