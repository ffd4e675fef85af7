//! Finds the work that nobody is looking after: a lost node's, a cancelled task in the queue, and what became
//! this node's by a commit whose answer never came.

use std::collections::BTreeSet;
use std::sync::Arc;

use embercell_policy::Caller;
use embercell_sys::threads::lock;
use uuid::Uuid;

use super::{Fleet, LOOK_EVERY};
use crate::task::{Error, Service};

const AT_ONCE: u32 = 100;

impl Service {
    pub(super) async fn keep_taking_over(self: &Arc<Self>, fleet: &Fleet) {
        loop {
            match self.take_over_some(fleet).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "cannot look for work that has no node"),
            }
            let _ = tokio::time::timeout(LOOK_EVERY, fleet.chores.notified()).await;
        }
    }

    /// Returns whether there may be more.
    async fn take_over_some(self: &Arc<Self>, fleet: &Fleet) -> Result<bool, Error> {
        for id in self.store.queue().to_cancel(false, u32::MAX).await? {
            lock(&self.live).get(&id).inspect(|live| live.cancel.cancel());
        }
        if self.draining.is_cancelled() {
            return Ok(false);
        }
        for name in self.store.losses().mark_lapsed().await? {
            tracing::warn!(node = name, "a node is lost: its lease has run out");
        }
        let lost = self.store.losses().placements_on_lost_nodes(AT_ONCE).await?;
        for id in lost {
            if !self.store.losses().take_from_lost_node(id).await?
                && let Some((record, spec)) = self.store.sandboxes().get(Caller::host().scope(), id).await?
            {
                self.nodes().write_off(record, &spec).await?;
            }
        }
        let cancelled = self.store.queue().to_cancel(true, AT_ONCE).await?;
        for id in &cancelled {
            self.store.queue().pin_here(*id).await?;
        }
        self.take_up_strays().await?;
        self.end_orphaned_imports().await?;
        fleet.links.review(&self.store).await?;
        Ok(cancelled.len() == AT_ONCE as usize)
    }

    async fn take_up_strays(self: &Arc<Self>) -> Result<(), Error> {
        let is_stray = |id: &Uuid| !lock(&self.live).contains_key(id) && !self.lasting.keeps(*id);
        for id in BTreeSet::from_iter(self.store.placements().ids_here().await?.into_iter().filter(is_stray))
        {
            // Its row is read again, since it may have ended, or been handed over, after the first look.
            let _handover = self.handover.lock().await;
            if !is_stray(&id) {
                continue;
            }
            match self.take_up_stray(id).await {
                Ok(()) => {}
                Err(error @ Error::Outage(_)) => return Err(error),
                Err(error) => tracing::error!(%error, %id, "cannot take up a task or a sandbox"),
            }
        }
        Ok(())
    }

    async fn take_up_stray(self: &Arc<Self>, id: Uuid) -> Result<(), Error> {
        let Some(row) = self.store.placements().tasks_here(Some(id)).await?.pop() else {
            return self.end_stray_sandbox(id).await;
        };
        self.load_quotas(&row.task.tenant).await?;
        self.take_up(row)
    }
}
