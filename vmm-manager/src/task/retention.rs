//! Forgets finished tasks on request, and the oldest tasks, sandboxes and audit entries as `[retention]` demands.

use std::time::Duration;

use embercell_policy::config::mib_to_bytes;
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking, lock};
use embercell_types::time::now;
use jiff::SignedDuration;
use uuid::Uuid;

use super::{Error, Service};

const LOOK_EVERY: Duration = Duration::from_secs(60);
/// For one commit, which the tasks that run wait for.
const BATCH: u32 = 100;

impl Service {
    /// The files go first: a row without them can be deleted again, but files without a row are lost.
    pub(super) async fn forget(&self, ids: &[Uuid]) -> Result<(), Error> {
        let folders: Vec<_> = ids.iter().map(|id| self.folders.results_of(*id)).collect();
        blocking(move || folders.iter().try_for_each(|folder| remove_folder(folder))).await?;
        self.erase_shared_results(ids).await?;
        if self.disk.is_full() {
            self.disk.release_reserve();
        }
        self.store.tasks().delete(ids).await?;
        ids.iter().for_each(|id| drop(lock(&self.live).remove(id)));
        Ok(())
    }

    /// Never returns.
    pub(super) async fn keep_retention(&self) {
        loop {
            match async { Ok::<_, Error>(self.forget_some().await? || self.prune_audit().await?) }.await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => tracing::error!(%error, "cannot apply [retention]"),
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn prune_audit(&self) -> Result<bool, Error> {
        let Some(seconds) = self.config().retention.audit_seconds else { return Ok(false) };
        Ok(self.store.audit().prune(now() - SignedDuration::from_secs(seconds.into())).await?)
    }

    /// Returns whether there were any.
    async fn forget_some(&self) -> Result<bool, Error> {
        let retention = self.config().retention;
        if retention.task_seconds.is_none() && retention.tasks_mib.is_none() {
            return Ok(false);
        }
        let too_old = retention.task_seconds.map(|seconds| now() - SignedDuration::from_secs(seconds.into()));
        let (most, mut total, mut ids) = (
            retention.tasks_mib.map_or(u64::MAX, mib_to_bytes),
            self.store.tasks().finished_bytes().await?,
            Vec::new(),
        );
        for (id, ended_at, bytes) in self.store.tasks().oldest_finished(BATCH).await? {
            // Its caller gets the time to fetch it, however large it is.
            let is_surplus = total > most && now() - LOOK_EVERY > ended_at;
            if !is_surplus && too_old.is_none_or(|limit| ended_at > limit) {
                break;
            }
            total = total.saturating_sub(bytes);
            ids.push(id);
        }
        if !ids.is_empty() {
            self.forget(&ids).await?;
            self.forget_sandboxes(&ids).await?;
            tracing::info!(count = ids.len(), "forgot old tasks and sandboxes");
        }
        Ok(!ids.is_empty())
    }
}
