//! Frees the disk of images that nobody needs.

use std::collections::BTreeSet;

use embercell_images::ImageStore;
use embercell_policy::{Caller, Scope};
use embercell_store::audit::Event;
use embercell_sys::threads::blocking;
use embercell_types::digest::Digest;
use embercell_types::image::{NamedImage, Pruned};
use embercell_types::tenancy::Role;
use embercell_types::visibility::Owned;

use super::names::tenant_of;
use super::{ImageScope, ImageService};
use crate::error::Error;

const PAGE: u32 = 100;

impl ImageService {
    /// Removes the names that tasks pulled, where no unfinished task has the image.
    pub async fn forget_pulled(
        &self,
        caller: &Caller,
        image_scope: &ImageScope,
    ) -> Result<Vec<NamedImage>, Error> {
        caller.require_role(if image_scope.catalog { Role::Operator } else { Role::User })?;
        let scope =
            Scope { tenant: tenant_of(caller, image_scope)?.or(caller.scope().tenant), ..caller.scope() };
        let (in_use, mut removed) = (self.in_use().await?, Vec::new());
        let mut after = (!image_scope.catalog).then(String::new);
        while let Some(cursor) = after {
            let page = self.store.images().list(scope, &cursor, PAGE).await?;
            after = page.last().map(|(cursor, _)| cursor.clone());
            for (_, named) in page {
                if named.provenance.pulled_by_task
                    && !in_use.contains(&(named.tenant().into(), named.digest.clone()))
                {
                    self.store.images().delete(&named, Event::image_removed(caller, &named)).await?;
                    removed.push(named);
                }
            }
        }
        Ok(removed)
    }

    /// What the disk gained would tell a tenant of the others' images, so it learns what its quota gained.
    pub async fn finish_pruning(&self, caller: &Caller, removed: Vec<NamedImage>) -> Result<Pruned, Error> {
        let mut freed_bytes = self.collect_tenants().await?;
        match caller.key.role {
            Role::Operator => freed_bytes += self.collect_catalog().await?,
            _ => freed_bytes = removed.iter().map(|named| named.stored_bytes).sum(),
        }
        Ok(Pruned { removed, freed_bytes })
    }

    /// A running daemon holds these open. A stopped one needs them when it starts again.
    async fn in_use(&self) -> Result<BTreeSet<(String, Digest)>, Error> {
        if self.store.is_shared() {
            return Ok(self.store.placements().images_in_use().await?);
        }
        let tasks = self.store.tasks().unfinished().await?.into_iter();
        let sandboxes = self.store.sandboxes().unfinished().await?.into_iter();
        // One that is saved has a copy of its own.
        let sandboxes = sandboxes.filter(|(record, _)| record.saved.is_none());
        let plans = tasks
            .map(|row| (row.task.tenant, row.plan))
            .chain(sandboxes.map(|(record, spec)| (record.tenant, spec.plan)));
        Ok(plans.map(|(tenant, plan)| (tenant, plan.profile.shape().image_digest().clone())).collect())
    }

    /// Returns how many bytes came free.
    pub async fn collect_tenants(&self) -> Result<u64, Error> {
        self.collect(&self.image_store, || async { Ok(self.store.images().digests().await?) }).await
    }

    pub async fn collect_catalog(&self) -> Result<u64, Error> {
        let named = || async { Ok(self.catalog.all()?.into_iter().map(|named| named.digest).collect()) };
        self.collect(&self.catalog.image_store, named).await
    }

    async fn collect<Named: Future<Output = Result<BTreeSet<Digest>, Error>>>(
        &self,
        image_store: &ImageStore,
        named: impl Fn() -> Named,
    ) -> Result<u64, Error> {
        let (image_store, mut kept) = (image_store.clone(), named().await?);
        let first = kept.clone();
        let condemned = blocking(move || image_store.condemn(&first)).await?;
        if !condemned.is_empty() {
            kept = named().await?;
            kept.extend(self.in_use().await?.into_iter().map(|(_, digest)| digest));
        }
        Ok(blocking(move || condemned.remove(&kept)).await?.bytes)
    }
}
