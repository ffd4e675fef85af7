//! Stores and publishes what an attempt came to.

use std::path::PathBuf;
use std::time::Duration;

use embercell_sys::files::remove_folder;
use embercell_sys::threads::blocking_if_there;
use embercell_types::receipt::Envelope;
use embercell_types::record::{Output, State, Task, TaskError, Timings, Usage};
use embercell_types::time::now;
use embercell_types::usage::Consumption;

use super::ending::{Ending, Verdict};
use super::live::Live;
use super::outcome::Outcome;
use super::{Error, Service};

/// Nothing signals that a full disk has room again.
pub(super) const STORE_RETRY: Duration = Duration::from_secs(2);

/// What becomes of a task after an attempt.
#[derive(PartialEq)]
pub(super) enum Next {
    Again,
    /// It is done, or left to the next daemon.
    Nothing,
    /// It is in the fleet's queue, or another node's.
    Elsewhere,
}

impl Service {
    pub(super) async fn conclude(&self, live: &Live, ending: Ending) -> Next {
        let (mut task, can_move) = (live.current(), self.fleet.is_some() && live.plan.is_movable());
        if self.check_lease().is_err() {
            return Next::Nothing;
        }
        if task.state == State::Queued && matches!(ending, Ending::Interrupted) {
            // One that is still this node's afterwards is taken up again, as a stray.
            let is_let_go = can_move
                && (self.store.placements().hand_back(task.id).await.is_ok()
                    || !self.draining.is_cancelled());
            return if is_let_go { self.let_go_of(&task).await } else { Next::Nothing };
        }
        let has_lost_input = matches!(ending, Ending::NodeLost) && !can_move;
        let (folders, synced) = (self.folders.clone(), task.clone());
        match blocking_if_there(folders.attempt_of(&task), move |_| folders.sync_results(&synced)).await {
            Ok(()) => apply(&mut task, ending),
            Err(error) => apply(&mut task, Ending::Faulted(error.into())),
        }
        if matches!(task.state, State::Failed | State::Error) && self.disk.is_full() {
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
        let gathering = self.despite_outages(|| self.gather_for_receipt(live));
        let Some(gathered) = self.unless_leaving(gathering).await else { return Next::Nothing };
        let receipt = async { Ok::<_, Error>(self.sign_receipt(live, gathered.map(|()| &task)?).await?) };
        let receipt =
            receipt.await.inspect_err(|error| tracing::error!(%error, "a task gets no receipt")).ok();
        let outcome = Outcome { task, receipt };
        if self.fleet.is_some()
            && let Err(error) = outcome.save(&self.folders)
        {
            tracing::warn!(%error, "cannot keep a result for the next start");
        }
        self.deliver(live, outcome).await
    }

    /// A task that is not done gets another attempt.
    pub(super) async fn deliver(&self, live: &Live, Outcome { mut task, receipt }: Outcome) -> Next {
        let (again, can_move) = (!task.done, self.fleet.is_some() && live.plan.is_movable());
        let obsolete = if again { self.folders.attempt_of(&task) } else { self.folders.inputs_of(task.id) };
        let used = Consumption::of(&task, live.plan.input_bytes() + live.stdin.appended_bytes(), !again);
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
            true if can_move => self.let_go_of(&task).await,
            true => Next::Again,
            false => Next::Nothing,
        };
        let id = task.id;
        live.task.send_replace(task);
        if !again {
            self.unless_leaving(self.erase_shared_inputs(id, &live.plan)).await;
        }
        next
    }

    /// Returns whether the task was still this node's, or nothing if the service stops first.
    async fn store_result(
        &self,
        task: &Task,
        receipt: Option<&Envelope>,
        used: &Consumption,
    ) -> Option<bool> {
        loop {
            let shared = self.note_outage(self.unless_leaving(self.share_results(task)).await?);
            let store = async {
                shared?;
                Ok(self.store.tasks().end_attempt(task, receipt, used).await?)
            };
            match store.await {
                Ok(was_own) => return Some(was_own),
                Err(Error::DiskFull) if self.disk.release_reserve() => continue,
                Err(error @ Error::Outage(_)) => tracing::warn!(%error, "cannot yet store a result"),
                Err(error) => tracing::error!(%error, "cannot store a result"),
            }
            self.stopping.run_until_cancelled(tokio::time::sleep(STORE_RETRY)).await?;
        }
    }

    async fn let_go_of(&self, task: &Task) -> Next {
        erase(self.folders.inputs_of(task.id)).await;
        Next::Elsewhere
    }
}

async fn erase(folder: PathBuf) {
    if let Err(error) = blocking_if_there(folder, remove_folder).await {
        tracing::error!(%error, "cannot erase a task's files");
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
