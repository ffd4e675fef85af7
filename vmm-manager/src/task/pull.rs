//! Imports the image of a queued task.

use std::sync::Arc;
use std::time::Duration;

use embercell_images::Image;
use embercell_images::gauge::Gauge;
use embercell_images::rejection::Cause;

use super::attempt::Ending;
use super::live::Live;
use super::{Error, Service};
use crate::catalog::image_in;
use crate::image::{NamedImage, Pull};
use crate::policy::{self, ImageFacts};
use crate::record::Task;

const REPORT_EVERY: Duration = Duration::from_millis(200);

impl Service {
    /// Also settles the plan, now that the image's accounts are known. The error is how the attempt ends.
    pub(super) async fn pull_for(&self, live: &Live, pull: &Pull) -> Result<(), Ending> {
        let outcome = async {
            let task = live.current();
            let tenant = live.plan.purpose.image_tenant(&task.tenant);
            let quota = self
                .settings_of(&task.tenant)
                .await?
                .quotas
                .or(self.config.quotas)
                .stored_mib
                .filter(|_| tenant.is_some());
            let gauge = self.library.gauge(quota, live.cancel.child_token());
            let report = async {
                let mut ticks = tokio::time::interval(REPORT_EVERY);
                loop {
                    ticks.tick().await;
                    let progress = Some(gauge.progress());
                    live.task.send_if_modified(|task| {
                        std::mem::replace(&mut task.importing, progress) != progress
                    });
                }
            };
            let image = tokio::select! {
                image = self.obtain(tenant, &task, pull, &gauge) => image?,
                never = report => never,
            };
            let facts = ImageFacts::of_pulled(pull, &image);
            live.image.get_or_init(|| image);
            Ok(live.plan.clone().with_image(&facts)?)
        };
        let plan = outcome.await.map_err(|error: Error| match &error {
            _ if live.cancel.is_cancelled() => Ending::Cancelled,
            _ => Ending::of_import(&error),
        })?;
        live.task.send_modify(|task| (task.importing, task.isolation) = (None, plan.profile.isolation()));
        live.settled.get_or_init(|| plan);
        Ok(())
    }

    async fn obtain(
        &self,
        tenant: Option<&str>,
        task: &Task,
        pull: &Pull,
        gauge: &Arc<Gauge>,
    ) -> Result<Image, Error> {
        let digest = &pull.image.digest;
        // The daemon may have started again since, under other rules.
        policy::check_provenance(
            &pull.provenance(true),
            &self.config.registries,
            &self.library.fingerprints(),
        )?;
        let Some(tenant) = tenant else { return self.library.pull(None, pull, gauge).await };
        // Of many tasks that name one new image, the first imports it for all.
        let _first = self.imports.pulling.take(&format!("{tenant} {digest}")).await;
        let image = match image_in(&self.library.depot, digest)? {
            Some(image) if self.library.has(tenant, digest).await? => image,
            _ => {
                let _turn = self.imports.unpacking.take(tenant).await;
                self.library.pull(Some(tenant), pull, gauge).await?
            }
        };
        let named = NamedImage::new(pull.reference.name(), &image, pull.provenance(true));
        let _allowance = self.charge_for(tenant, &image, 0).await?;
        self.library.enroll_pulled(task, named).await?;
        Ok(image)
    }
}

impl Ending {
    /// Only what may pass is worth a retry.
    pub(super) fn of_import(error: &Error) -> Self {
        let may_pass = match error {
            Error::Image(rejection) => matches!(rejection.cause, Cause::Unreachable | Cause::Interrupted),
            other => matches!(other, Error::Io(_) | Error::Store(_) | Error::DiskFull),
        };
        Self::ImportFailed { error: error.in_record(), may_pass }
    }
}
