//! One async task owns each Embercell task, and alone moves it between these states.
//!
//! ```text
//!             ┌────────── error, with a retry left ──────────┐
//!             ▼                                              │
//! submit ▶ queued ── room, sandbox, files ──▶ running ───────┴▶ succeeded, failed, timed_out,
//!             │                                                 out_of_memory, cancelled, error
//!             └▶ cancelled; failed (no image, files not written); error (no sandbox)
//! ```
//!
//! When the daemon stops, a queued task stays queued. A running one is left to the next daemon, or ends as `error`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embercell_protocol::message::Exit;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::attempt::{Attempt, milliseconds};
use super::custody::Custody;
use super::ending::{Ending, Verdict};
use super::live::Live;
use super::permits::{Pass, Tokens};
use super::queue::Ticket;
use super::revocation::Standing;
use super::service::Service;
use crate::egress::{Journal, Session};
use crate::record::{Output, State, Task, TaskError, Timings, Usage};
use crate::runtime::Orphan;
use crate::sandbox::{Fault, Sandbox};
use crate::usage::Consumption;
use crate::util::{blocking_if_there, lock, now, remove_folder};

/// Nothing signals that a full disk has room again.
pub(super) const STORE_RETRY: Duration = Duration::from_secs(2);

/// What an attempt holds that outlasts it.
pub(super) struct Claimed {
    pub sandbox: Sandbox,
    pub session: Session,
    pub hurry: Option<AbortOnDropHandle<()>>,
}

/// Where an attempt stands when this daemon gets it.
pub(super) enum Beginning {
    /// With its tenant's standing, if it starts at once.
    Queued(Option<Standing>),
    Orphaned(Box<(Orphan, Custody)>),
    /// It was running, and its sandbox did not outlast the daemon.
    Lost,
}

impl Service {
    /// For a task that the store holds as queued or running.
    pub(super) fn take_charge(self: &Arc<Self>, live: Live, mut ticket: Ticket, mut beginning: Beginning) {
        let (live, service) = (Arc::new(live), Arc::clone(self));
        let id = live.task.borrow().id;
        lock(&self.live).insert(id, Arc::clone(&live));
        let attempts = async move {
            while service.advance(&live, ticket, beginning).await {
                (ticket, beginning) =
                    (service.ticket_for(&live.current().tenant, &live.plan), Beginning::Queued(None));
            }
            if live.task.borrow().done {
                lock(&service.live).remove(&id);
            }
        };
        self.attempts.spawn(attempts.instrument(tracing::error_span!("task", task_id = %id)));
    }

    /// Sees one attempt through. Returns whether another is due.
    async fn advance(&self, live: &Live, mut ticket: Ticket, beginning: Beginning) -> bool {
        let (mut claimed, is_orphaned) = (None, matches!(beginning, Beginning::Orphaned(_)));
        let attempt = async {
            match beginning {
                Beginning::Queued(standing) => self.attempt(live, &mut ticket, standing, &mut claimed).await,
                Beginning::Orphaned(found) => self.adopt(live, *found, &mut claimed).await,
                Beginning::Lost => Ok(Ending::Interrupted),
            }
        };
        let ending = self.stopping.run_until_cancelled(attempt).await.unwrap_or(Ok(Ending::Interrupted));
        let ending = ending.unwrap_or_else(Ending::Faulted);
        let is_interrupted = matches!(ending, Ending::Interrupted);
        let Some(Claimed { sandbox, session, hurry }) = claimed else {
            ticket.wind_down();
            let is_left = is_interrupted && is_orphaned && self.sites.is_leaving();
            return !is_left && self.conclude(live, ending).await;
        };
        if is_interrupted && sandbox.will_be_left() {
            session.suspend().await;
            return false;
        }
        let ending = match ending {
            _ if !sandbox.ran_out_of_memory() => ending,
            Ending::Exited(exit) => Ending::Exited(Exit { out_of_memory: true, ..exit }),
            Ending::Faulted(Fault::Lost(_) | Fault::Agent(_)) => Ending::SandboxOutOfMemory,
            other => other,
        };
        // The guest is halted and cut off before anyone hears that the task is done. Clearing up after it can wait.
        sandbox.halt();
        ticket.wind_down();
        let ledger = session.finish().await;
        live.task.send_modify(|task| task.egress.ledger.add(ledger));
        let again = self.conclude(live, ending).await;
        drop(hurry);
        // A task that waits may be waiting for this sandbox's memory.
        if !again && self.queue.counts(None).queued == 0 {
            sandbox.yield_cpu();
            self.pools.rush.until_lull(tokio::time::Instant::now()).await;
        }
        sandbox.destroy().await;
        again
    }

    /// For a step that a queued task can give up. The error is how its attempt then ends.
    async fn unless_stopped<T>(&self, live: &Live, step: impl Future<Output = T>) -> Result<T, Ending> {
        tokio::select! {
            biased;
            () = live.cancel.cancelled() => Err(Ending::Cancelled),
            () = self.draining.cancelled() => Err(Ending::Interrupted),
            outcome = step => Ok(outcome),
        }
    }

    async fn attempt(
        &self,
        live: &Live,
        ticket: &mut Ticket,
        standing: Option<Standing>,
        claimed: &mut Option<Claimed>,
    ) -> Result<Ending, Fault> {
        if let Some(pull) = &live.plan.pull
            && let Err(ending) = self.unless_stopped(live, self.pull_for(live, pull)).await.flatten()
        {
            return Ok(ending);
        }
        let plan = live.settled_plan();
        let (tenant, image) = {
            let task = live.task.borrow();
            (task.tenant.clone(), task.image.clone())
        };
        let start = async {
            ticket.until_called().await.map_err(|never| Fault::Start(never.to_string()))?;
            let (called, hurry) = (Instant::now(), self.pools.rush.join());
            live.task.send_modify(|task| {
                let waited = jiff::Timestamp::now().duration_since(task.created_at);
                task.timings.queued_ms = milliseconds(waited.try_into().unwrap_or_default());
            });
            let Standing { settings, changes } = match standing.filter(Standing::is_current) {
                Some(standing) => standing,
                None => self.standing_of(&tenant).await.map_err(|error| Fault::Host(error.to_string()))?,
            };
            self.check_still_granted(plan, &image, &settings)?;
            let pass = Pass {
                service: self,
                tenant: &tenant,
                access: &plan.access,
                tokens: Tokens::issue(&plan.access)?,
            };
            let permit = pass.first_permit(&settings).await?;
            let sandbox = self.pools.claim(&plan.profile).await?;
            let session =
                Session::begin(&self.gateway, sandbox.network(), permit, Journal::new(sandbox.folder()));
            Ok::<_, Fault>((Claimed { sandbox, session, hurry: Some(hurry.fade()) }, pass, changes, called))
        };
        let (started, pass, changes, called) = match self.unless_stopped(live, start).await {
            Ok(started) => started?,
            Err(ending) => return Ok(ending),
        };
        let Claimed { sandbox, session, .. } = claimed.insert(started);
        let versions = self.provider.runtimes.versions(plan.profile.shape()).await?;
        live.task.send_modify(|task| {
            (task.isolation.start, task.versions) = (Some(sandbox.start()), Some(versions))
        });
        let attempt = Attempt { service: self, live, plan, sandbox, pass: &pass };
        pass.kept_current(session, changes, attempt.run(called)).await
    }

    /// Stores and publishes what an attempt came to. Returns whether the task is queued again.
    async fn conclude(&self, live: &Live, ending: Ending) -> bool {
        let mut task = live.current();
        if task.state == State::Queued && matches!(ending, Ending::Interrupted) {
            return false;
        }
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
        let again = task.state == State::Error && task.attempt <= live.plan.job.retries;
        let obsolete = if again { self.folders.attempt_of(&task) } else { self.folders.inputs_of(task.id) };
        let used = Consumption::of(&task, live.plan.input_bytes() + live.stdin.appended_bytes(), !again);
        let mut receipt = None;
        if again {
            requeue(&mut task);
        } else {
            let failed = |error: &std::io::Error| tracing::error!(%error, "a task gets no receipt");
            receipt = self.sign_receipt(live, &task).await.inspect_err(failed).ok();
        }
        while let Err(error) = self.store.end_attempt(&task, receipt.as_ref(), &used).await {
            if error.is_disk_full() && self.disk.release_reserve() {
                continue;
            }
            tracing::error!(%error, "cannot store a result");
            if self.stopping.run_until_cancelled(tokio::time::sleep(STORE_RETRY)).await.is_none() {
                return false;
            }
        }
        if let Err(error) = blocking_if_there(obsolete, remove_folder).await {
            tracing::error!(%error, "cannot erase a task's files");
        }
        live.task.send_replace(task);
        again
    }
}

fn apply(task: &mut Task, ending: Ending) {
    if task.state == State::Running
        && matches!(ending, Ending::Faulted(_) | Ending::Interrupted | Ending::SandboxOutOfMemory)
    {
        (task.stdout.truncated, task.stderr.truncated) = (true, true);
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
