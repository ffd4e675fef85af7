//! Takes on tasks that were not submitted to this daemon: an earlier daemon's, and those from a fleet's queue.

use std::sync::Arc;
use std::time::Duration;

use embercell_policy::Purpose;
use embercell_store::Unfinished;
use embercell_types::record::{Channel, State};
use uuid::Uuid;

use super::access::Tasks;
use super::driver::Beginning;
use super::live::Live;
use super::recording::stored;
use crate::error::Error;
use crate::instance::{Ending, Instances};
use crate::scheduler::Reservation;

impl Tasks {
    /// For the tasks that an earlier daemon left unfinished. Their tenants' quotas must be loaded.
    pub(crate) async fn take_over(
        &self,
        mut unfinished: Vec<Unfinished>,
        instances: &Instances,
    ) -> Result<(), Error> {
        // Those that run must have their resources before any other is granted some.
        unfinished.sort_by_key(|row| row.task.state != State::Running);
        for mut row in unfinished {
            self.cluster.adapt(&mut row);
            let beginning = self.beginning_after_restart(&mut row, instances).await?;
            let Unfinished { task, plan, cancel_requested, .. } = row;
            let reservation = match beginning {
                Beginning::Orphaned(_) => self.scheduler.enter_running(&task.tenant, task.resources),
                Beginning::Queued(_) => self.cluster.enter_accepted(&task.tenant, &plan),
                _ => self.scheduler.enter_blocked(&task.tenant, task.resources),
            };
            let has_image = plan.pull.is_none() || task.state == State::Running;
            let image = instances.provider.image_of(plan.profile.shape()).ok().filter(|_| has_image);
            let live = Live::new(task, plan, image, &self.folders)?;
            // A build's import ended with the daemon that had it.
            if cancel_requested || live.plan.purpose != Purpose::Command {
                live.cancel.cancel();
            }
            self.drivers.spawn(live, reservation, beginning);
        }
        Ok(())
    }

    async fn beginning_after_restart(
        &self,
        Unfinished { task, is_orphaned, .. }: &mut Unfinished,
        instances: &Instances,
    ) -> Result<Beginning, Error> {
        if *is_orphaned {
            return Ok(Beginning::Ended(Ending::NodeLost.into()));
        }
        if let Some(outcome) = self.blobs.staged(task) {
            return Ok(Beginning::Concluded(outcome.into()));
        }
        if task.state != State::Running {
            return Ok(Beginning::Queued(None));
        }
        // At once, so that a reader who comes back finds its offset.
        for channel in [Channel::Stdout, Channel::Stderr] {
            *task.output_mut(channel) =
                stored(self.folders.output_of(task.id, task.attempt, channel)).await?;
        }
        task.egress.ledger.incomplete = true;
        Ok(match instances.take_orphan(task.id) {
            Some(orphan) => Beginning::Orphaned(orphan.into()),
            None => Beginning::Ended(Ending::Interrupted.into()),
        })
    }

    /// Takes tasks out of a fleet's queue whenever this node has the resources. Never returns.
    pub(crate) async fn keep_claiming(self: Arc<Self>) {
        loop {
            let claim = async {
                let _claiming = self.table().claiming.lock().await;
                let (claimed, pause) = self.cluster.claim().await?;
                for (row, reservation) in claimed {
                    // If it was submitted here, its local inputs may still be being erased.
                    let _id_lock = self.table().live.lock_id(row.task.id).await;
                    self.take_on(row, reservation)?;
                }
                Ok::<_, Error>(pause)
            };
            let pause = claim.await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot take a task from the queue");
                Duration::MAX
            });
            self.cluster.until_claim_is_due(pause).await;
        }
    }

    /// For an id that the store has placed on this node. If it is a task with no driver, it gets one. That happens
    /// after another node is lost, and after a commit whose answer never came. Returns false if it is no task.
    pub(crate) async fn take_on_if_stray(&self, id: Uuid) -> Result<bool, Error> {
        if self.table().live.get(id).is_some() {
            return Ok(true);
        }
        let _claiming = self.table().claiming.lock().await;
        let _id_lock = self.table().live.lock_id(id).await;
        if self.table().live.get(id).is_some() {
            return Ok(true);
        }
        // Read under the locks, since it may have ended or been handed back after the caller's look.
        let Some(row) = self.store.placements().tasks_here(Some(id)).await?.pop() else { return Ok(false) };
        self.quotas.load(&row.task.tenant).await?;
        let may_start = row.is_reserved && !row.is_orphaned && row.task.state == State::Queued;
        let reservation = self.cluster.placed(
            self.cluster.enter_accepted(&row.task.tenant, &row.plan),
            &row.plan,
            may_start,
        );
        self.take_on(row, reservation).map(|()| true)
    }

    /// Stops those of this node's tasks that were cancelled at another node.
    pub(crate) async fn apply_cancels(&self) -> Result<(), Error> {
        let ids = self.cluster.cancelled_tasks().await?;
        ids.into_iter().filter_map(|id| self.table().live.get(id)).for_each(|live| live.cancel.cancel());
        Ok(())
    }

    fn take_on(&self, mut row: Unfinished, reservation: Reservation) -> Result<(), Error> {
        // Its last driver has handed it back and is about to end. It is then found as a stray.
        if self.table().live.get(row.task.id).is_some() {
            return Ok(());
        }
        self.cluster.adapt(&mut row);
        let Unfinished { task, plan, cancel_requested, is_reserved, is_orphaned } = row;
        let beginning = if is_orphaned || task.state == State::Running {
            Beginning::Ended(Ending::NodeLost.into())
        } else {
            Beginning::Queued(None)
        };
        let mut live = Live::new(task, plan, None, &self.folders)?;
        live.is_reserved = is_reserved;
        // A build's import is with the daemon that admitted it.
        if cancel_requested || (live.plan.purpose != Purpose::Command && !is_orphaned) {
            live.cancel.cancel();
        }
        self.drivers.spawn(live, reservation, beginning);
        Ok(())
    }
}
