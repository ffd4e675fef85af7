//! Stores and publishes what an attempt came to.

use std::sync::Arc;
use std::time::Duration;

use embercell_policy::config::Current;
use embercell_store::Store;
use embercell_sys::threads::blocking_if_exists;
use embercell_types::receipt::Envelope;
use embercell_types::record::{Output, State, Task, TaskError, Timings, Usage};
use embercell_types::time::now;
use embercell_types::usage::Consumption;

use super::live::Live;
use super::receipts::sign_receipt;
use crate::cluster::{Blobs, Cluster, Outcome};
use crate::disk::Disk;
use crate::error::Error;
use crate::folders::{Folders, erase};
use crate::instance::{Ending, Verdict};
use crate::keyed_semaphore::KeyedSemaphore;
use crate::metrics::Metrics;
use crate::receipt::Signer;
use crate::shutdown::Shutdown;

/// How many of a tenant's tasks that have no instance may be storing their results at once. Without a limit, a mass
/// cancel would put thousands of commits ahead of other tenants' requests.
pub(super) const ENDINGS_AT_ONCE: usize = 4;
/// How long a daemon that is leaving waits for the database or the bucket. Its lease runs down meanwhile.
const WAIT_WHEN_LEAVING: Duration = Duration::from_secs(1);

/// What becomes of a task after an attempt.
#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Retry,
    /// It is done, or left to the next daemon.
    Nothing,
    /// It is in the fleet's queue, or another node's.
    Elsewhere,
}

pub struct Results {
    pub config: Current,
    pub store: Store,
    pub folders: Folders,
    pub disk: Disk,
    pub shutdown: Shutdown,
    pub metrics: Arc<Metrics>,
    pub cluster: Arc<dyn Cluster>,
    pub blobs: Arc<Blobs>,
    pub signer: Signer,
    pub ending_turns: EndingTurns,
}

/// The turns of [`Results::conclude_in_turn`], by tenant.
pub struct EndingTurns(pub(super) KeyedSemaphore);

impl Default for EndingTurns {
    fn default() -> Self {
        Self(KeyedSemaphore::new(ENDINGS_AT_ONCE))
    }
}

impl Results {
    /// For a task that has no instance. Thousands of those may end at once.
    pub(super) async fn conclude_in_turn(&self, live: &Live, ending: Ending) -> Next {
        let tenant = live.task.borrow().tenant.clone();
        // At a stop they all go on at once, so that their deadlines do not add up.
        let _turn = self.shutdown.stopping.run_until_cancelled(self.ending_turns.0.take(&tenant)).await;
        Box::pin(self.conclude(live, ending)).await
    }

    pub(super) async fn conclude(&self, live: &Live, ending: Ending) -> Next {
        let mut task = live.current();
        let can_move = self.cluster.can_move(&live.plan);
        if self.shutdown.lease_lost.is_cancelled() {
            return Next::Nothing;
        }
        if task.state == State::Queued && matches!(ending, Ending::Interrupted) {
            // One that is still this node's afterwards is taken up again, as a stray.
            let is_let_go = can_move
                && (self.cluster.hand_back(task.id).await.is_ok() || !self.shutdown.draining.is_cancelled());
            return if is_let_go { self.let_go_of(&task).await } else { Next::Nothing };
        }
        let has_lost_input = matches!(ending, Ending::NodeLost) && !can_move;
        let folders = self.folders.clone();
        let synced = task.clone();
        match blocking_if_exists(folders.attempt_of(&task), move |_| folders.sync_results(&synced)).await {
            Ok(()) => apply(&mut task, ending),
            Err(error) => apply(&mut task, Ending::Faulted(error.into())),
        }
        if matches!(task.state, State::Failed | State::Error) && self.disk.is_full().await {
            blame_the_disk(&mut task);
        }
        if task.state == State::Error && live.cancel.is_cancelled() {
            (task.state, task.error) = (State::Cancelled, None);
        }
        match &task.error {
            Some(TaskError { message, .. }) if task.state == State::Error => {
                tracing::warn!(attempt = task.attempt, "{message}");
            }
            _ => tracing::info!(state = %task.state, "task ended"),
        }

        self.metrics.note_attempt(&task);
        if task.state == State::Error && task.attempt <= live.plan.job.retries && !has_lost_input {
            return self.deliver(live, Outcome { task: Task { done: false, ..task }, receipt: None }).await;
        }
        let fetching =
            self.blobs.despite_outages(|| async { Ok(live.fetch_inputs_for_receipt(&self.blobs).await?) });
        let Some(fetched) = self.unless_leaving(fetching).await else { return Next::Nothing };
        let receipt = async {
            Ok::<_, Error>(
                sign_receipt(&self.signer, &self.folders, self.store.node(), live, fetched.map(|()| &task)?)
                    .await?,
            )
        };
        let receipt =
            receipt.await.inspect_err(|error| tracing::error!(%error, "a task gets no receipt")).ok();
        let outcome = Outcome { task, receipt };
        if let Err(error) = self.blobs.stage(&outcome).await {
            tracing::warn!(%error, "cannot keep a result for the next start");
        }
        self.deliver(live, outcome).await
    }

    /// A task that is not done gets another attempt.
    pub(super) async fn deliver(&self, live: &Live, Outcome { mut task, receipt }: Outcome) -> Next {
        let again = !task.done;
        let obsolete = if again { self.folders.attempt_of(&task) } else { self.folders.inputs_of(task.id) };
        let used = Consumption::of(&task, live.plan.input_bytes() + live.appended_bytes(), !again);
        if again {
            requeue(&mut task);
        }
        match self.store_result(&task, receipt.as_ref(), &used).await {
            None => return Next::Nothing,
            Some(false) => return self.let_go_of(&task).await,
            Some(true) => {}
        }
        erase(obsolete).await;
        let next = match again {
            true if self.cluster.can_move(&live.plan) => self.let_go_of(&task).await,
            true => Next::Retry,
            false => Next::Nothing,
        };
        let id = task.id;
        live.task.send_replace(task);
        if !again {
            self.unless_leaving(self.blobs.remove_inputs(id, &live.plan.shared_inputs)).await;
        }
        next
    }

    /// Returns whether the task was still this node's, or nothing if the daemon stops first.
    async fn store_result(
        &self,
        task: &Task,
        receipt: Option<&Envelope>,
        used: &Consumption,
    ) -> Option<bool> {
        let store = || async {
            let put = self.unless_leaving(self.blobs.put_results(task)).await.ok_or(Error::ShuttingDown)?;
            self.blobs.note_outage(put.map_err(Error::from))?;
            Ok(self.store.tasks().end_attempt(task, receipt, used).await?)
        };
        self.disk.retry_until_stored("a result", &self.shutdown.stopping, store).await
    }

    /// When the daemon stops, `step` gets a little longer, and is then left to the next daemon.
    async fn unless_leaving<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        let give_up = async {
            self.shutdown.stopping.cancelled().await;
            let is_for_good = !self.shutdown.is_leaving() && !self.shutdown.lease_lost.is_cancelled();
            tokio::time::sleep(if is_for_good { self.config.get().fleet.lease() } else { WAIT_WHEN_LEAVING })
                .await;
        };
        tokio::select! {
            biased;
            outcome = step => Some(outcome),
            () = give_up => None,
        }
    }

    async fn let_go_of(&self, task: &Task) -> Next {
        erase(self.folders.inputs_of(task.id)).await;
        Next::Elsewhere
    }
}

fn apply(task: &mut Task, ending: Ending) {
    if task.state == State::Running
        && matches!(
            ending,
            Ending::Faulted(_) | Ending::Interrupted | Ending::SandboxOutOfMemory | Ending::NodeLost
        )
    {
        (task.stdout.truncated, task.stderr.truncated) = (true, true);
        task.egress.ledger.incomplete |= matches!(ending, Ending::NodeLost);
    }
    (task.done, task.ended_at, task.importing) = (true, Some(now()), None);
    Verdict { state: task.state, exit_code: task.exit_code, signal: task.signal, error: task.error } =
        ending.into();
}

/// A guest meets the host's full disk as errors of its own, and the host cannot tell those from other failures.
fn blame_the_disk(task: &mut Task) {
    let symptom = task.error.take().map_or("the command failed".into(), |error| error.message);
    let message = format!("the host's disk is full, which may be why {symptom}");
    (task.state, task.error) = (State::Error, Some(TaskError::new("disk_full", message)));
}

fn requeue(task: &mut Task) {
    task.attempt += 1;
    (task.state, task.done, task.error) = (State::Queued, false, None);
    (task.started_at, task.ended_at, task.isolation.start) = (None, None, None);
    (task.stdout, task.stderr) = (Output::default(), Output::default());
    (task.artifacts, task.artifacts_omitted) = (Vec::new(), Vec::new());
    (task.timings, task.usage, task.versions) = (Timings::default(), Usage::default(), None);
}
