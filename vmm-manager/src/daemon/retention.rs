//! Forgets the oldest tasks, sandboxes and audit entries as `[retention]` demands.

use std::sync::Arc;
use std::time::Duration;

use embercell_policy::config::mib_to_bytes;
use embercell_types::time::now;
use jiff::SignedDuration;

use super::lifecycle::Daemon;
use crate::error::Error;

const LOOK_EVERY: Duration = Duration::from_secs(60);
/// For one commit, which the tasks that run wait for.
const BATCH: u32 = 100;

/// Never returns.
pub async fn keep_applying_retention(daemon: Arc<Daemon>) {
    loop {
        match async { Ok::<_, Error>(forget_some(&daemon).await? || prune_audit(&daemon).await?) }.await {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => tracing::error!(%error, "cannot apply [retention]"),
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

async fn prune_audit(daemon: &Daemon) -> Result<bool, Error> {
    let Some(seconds) = daemon.config().retention.audit_seconds else { return Ok(false) };
    Ok(daemon.store.audit().prune(now() - SignedDuration::from_secs(seconds.into())).await?)
}

/// Returns whether there were any.
async fn forget_some(daemon: &Daemon) -> Result<bool, Error> {
    let retention = daemon.config().retention;
    if retention.task_seconds.is_none() && retention.tasks_mib.is_none() {
        return Ok(false);
    }
    let too_old = retention.task_seconds.map(|seconds| now() - SignedDuration::from_secs(seconds.into()));
    let most = retention.tasks_mib.map_or(u64::MAX, mib_to_bytes);
    let mut total = daemon.store.tasks().finished_bytes().await?;
    let mut ids = Vec::new();
    for (id, ended_at, bytes) in daemon.store.tasks().oldest_finished(BATCH).await? {
        // Its caller gets the time to fetch it, however large it is.
        let is_surplus = total > most && now() - LOOK_EVERY > ended_at;
        if !is_surplus && too_old.is_none_or(|limit| ended_at > limit) {
            break;
        }
        total = total.saturating_sub(bytes);
        ids.push(id);
    }
    if !ids.is_empty() {
        daemon.tasks.forget(&ids).await?;
        daemon.sandboxes.forget(&ids).await?;
        tracing::info!(count = ids.len(), "forgot old tasks and sandboxes");
    }
    Ok(!ids.is_empty())
}
