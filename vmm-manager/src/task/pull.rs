//! Imports the image of a queued task or sandbox.

use std::sync::Arc;
use std::time::Duration;

use embercell_images::Image;
use embercell_images::progress::ImportProgress;
use embercell_images::rejection::Cause;
use embercell_policy::{ImageFacts, Plan};
use embercell_store::audit::Actor;
use embercell_types::image::Pull;
use embercell_types::oci::Progress;
use embercell_types::record::Task;
use tokio_util::sync::CancellationToken;

use super::ending::Ending;
use super::live::Live;
use super::{Error, Service};
use crate::library::Puller;

const REPORT_EVERY: Duration = Duration::from_millis(200);

impl Service {
    /// Also settles the plan, now that the image's accounts are known. The error is how the attempt ends.
    pub(super) async fn pull_for(&self, live: &Live, pull: &Pull) -> Result<(), Ending> {
        let outcome = async {
            let Task { id, tenant, owner, created_at, .. } = live.current();
            let puller = Puller { actor: Actor::Task { task: id }, tenant, owner, admitted_at: created_at };
            let report = |progress| {
                live.task.send_if_modified(|task| task.importing.replace(progress) != Some(progress));
            };
            let (plan, image) = self.pull_and_settle(&puller, &live.plan, pull, &live.cancel, report).await?;
            live.image.get_or_init(|| image);
            Ok(plan)
        };
        let plan = outcome.await.map_err(|error: Error| match &error {
            _ if live.cancel.is_cancelled() => Ending::Cancelled,
            _ => Ending::of_import(&error),
        })?;
        live.task.send_modify(|task| (task.importing, task.isolation) = (None, plan.profile.isolation()));
        live.settled.get_or_init(|| plan);
        Ok(())
    }

    pub(super) async fn pull_and_settle(
        &self,
        puller: &Puller,
        plan: &Plan,
        pull: &Pull,
        cancel: &CancellationToken,
        report: impl Fn(Progress),
    ) -> Result<(Plan, Image), Error> {
        let tenant = plan.purpose.image_tenant(&puller.tenant);
        let quotas = self.quotas_of_tenant(&puller.tenant).await?;
        let progress = self
            .library()
            .import_progress(quotas.stored_mib.filter(|_| tenant.is_some()), cancel.child_token());
        let reporting = async {
            let mut ticks = tokio::time::interval(REPORT_EVERY);
            loop {
                ticks.tick().await;
                report(progress.current());
            }
        };
        let image = tokio::select! {
            image = self.obtain(tenant, puller, pull, &progress) => image?,
            never = reporting => never,
        };
        Ok((plan.clone().with_image(&ImageFacts::of_pulled(pull, image.accounts()))?, image))
    }

    async fn obtain(
        &self,
        tenant: Option<&str>,
        puller: &Puller,
        pull: &Pull,
        progress: &Arc<ImportProgress>,
    ) -> Result<Image, Error> {
        let digest = &pull.image.digest;
        // The daemon may have started again since, under other rules.
        embercell_policy::check_provenance(
            &pull.provenance(true),
            &self.config().registries,
            &self.library().fingerprints(),
        )?;
        let Some(tenant) = tenant else {
            return self.library().pull(None, &puller.owner, pull, progress).await;
        };
        // Of many tasks that name one new image, the first imports it for all.
        let _first = self.imports.pulling.take(&format!("{tenant} {digest}")).await;
        let (library, mut own) = (self.library(), None);
        if library.has(tenant, Some(&puller.owner), digest).await? {
            own = library.fetch(&library.image_store, digest).await?;
        }
        let image = match own {
            Some(image) => image,
            None => {
                let _turn = self.imports.unpacking.take(tenant).await;
                self.library().pull(Some(tenant), &puller.owner, pull, progress).await?
            }
        };
        let named = image.named(pull.reference.name(), pull.provenance(true));
        let _allowance = self.charge_for(tenant, &image, 0).await?;
        library.share(&image).await?;
        self.library().enroll_pulled(puller, named).await?;
        Ok(image)
    }
}

impl Ending {
    /// Only what may pass is worth a retry.
    pub(super) fn of_import(error: &Error) -> Self {
        let may_pass = match error {
            Error::Image(rejection) => matches!(rejection.cause, Cause::Unreachable | Cause::Interrupted),
            other => matches!(other, Error::Io(_) | Error::Store(_) | Error::Outage(_) | Error::DiskFull),
        };
        Self::ImportFailed { error: error.in_record(), may_pass }
    }
}
