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
//! When the daemon stops, a queued task stays queued and a running one ends as `error`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embercell_protocol::message::{Exit, FailureKind, Status};
use tokio_util::task::AbortOnDropHandle;

use super::attempt::{Attempt, Ending, milliseconds};
use super::live::Live;
use super::output;
use super::permits::Pass;
use super::queue::Ticket;
use super::revocation::Standing;
use super::service::Service;
use crate::egress::Session;
use crate::record::{Channel, Output, State, Task, TaskError, Timings, Usage};
use crate::sandbox::{Fault, Sandbox};
use crate::util::{blocking_if_there, lock, now, remove_folder};

/// Nothing signals that a full disk has room again.
const STORE_RETRY: Duration = Duration::from_secs(2);

/// What an attempt holds that outlasts it.
struct Claimed {
    sandbox: Sandbox,
    session: Session,
    hurry: AbortOnDropHandle<()>,
}

impl Service {
    /// Takes charge of a task that the store holds as queued or running. `standing` is for one that starts at once.
    pub(super) fn adopt(self: &Arc<Self>, live: Live, mut ticket: Ticket, mut standing: Option<Standing>) {
        let (live, service) = (Arc::new(live), Arc::clone(self));
        let id = live.task.borrow().id;
        lock(&self.live).insert(id, Arc::clone(&live));
        self.workers.spawn(async move {
            while service.advance(&live, ticket, standing.take()).await {
                ticket = service.ticket_for(&live.current(), &live.plan);
            }
            if live.task.borrow().done {
                lock(&service.live).remove(&id);
            }
        });
    }

    /// Sees one attempt through. Returns whether another is due.
    async fn advance(&self, live: &Live, mut ticket: Ticket, standing: Option<Standing>) -> bool {
        let mut claimed = None;
        let found_running = live.task.borrow().state == State::Running;
        let ending = match found_running {
            true => self.salvage(live),
            false => tokio::select! {
                biased;
                () = self.stopping.cancelled() => Ending::Interrupted,
                ending = self.attempt(live, &mut ticket, standing, &mut claimed) => ending.unwrap_or_else(Ending::Faulted),
            },
        };
        let (sandbox, session, hurry) = match claimed {
            Some(Claimed { sandbox, session, hurry }) => (Some(sandbox), Some(session), Some(hurry)),
            None => (None, None, None),
        };
        let ending = match ending {
            _ if !sandbox.as_ref().is_some_and(Sandbox::ran_out_of_memory) => ending,
            Ending::Exited(exit) => Ending::Exited(Exit { out_of_memory: true, ..exit }),
            Ending::Faulted(Fault::Lost(_) | Fault::Agent(_)) => Ending::SandboxOutOfMemory,
            other => other,
        };
        // The guest is halted and cut off before anyone hears that the task is done. Clearing up after it can wait.
        sandbox.iter().for_each(Sandbox::halt);
        ticket.wind_down();
        if let Some(session) = session {
            let ledger = session.finish().await;
            live.task.send_modify(|task| task.egress.ledger.add(ledger));
        }
        let never_ran = live.task.borrow().state == State::Queued;
        let again =
            !(never_ran && matches!(ending, Ending::Interrupted)) && self.conclude(live, ending).await;
        drop(hurry);
        if let Some(sandbox) = sandbox {
            // A task that waits may be waiting for this sandbox's memory.
            if !again && self.queue.counts(None).queued == 0 {
                sandbox.yield_cpu();
                self.pools.rush.until_lull(tokio::time::Instant::now()).await;
            }
            sandbox.destroy().await;
        }
        again
    }

    async fn attempt(
        &self,
        live: &Live,
        ticket: &mut Ticket,
        standing: Option<Standing>,
        claimed: &mut Option<Claimed>,
    ) -> Result<Ending, Fault> {
        let pulled = match &live.plan.pull {
            Some(pull) => match live.cancel.run_until_cancelled(self.pull_for(live, pull)).await {
                Some(Ok(plan)) => Some(plan),
                Some(Err(ending)) => return Ok(ending),
                None => return Ok(Ending::Cancelled),
            },
            None => None,
        };
        let plan = pulled.as_ref().unwrap_or(&live.plan);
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
            plan.profile
                .check_still_granted(
                    settings.allow_root || self.has_root_of_its_own(plan, &image),
                    &self.config,
                )
                .map_err(|why| Fault::Start(why.into()))?;
            let pass = Pass::issue(self, &tenant, &plan.access)?;
            let permit = pass.first_permit(&settings).await?;
            let sandbox = self.pools.claim(&plan.profile).await?;
            let session = Session::begin(&self.gateway, sandbox.network(), permit);
            Ok::<_, Fault>((Claimed { sandbox, session, hurry: hurry.fade() }, pass, changes, called))
        };
        let Some(started) = live.cancel.run_until_cancelled(start).await else {
            return Ok(Ending::Cancelled);
        };
        let (started, pass, changes, called) = started?;
        let Claimed { sandbox, session, .. } = claimed.insert(started);
        live.task.send_modify(|task| task.isolation.start = Some(sandbox.start()));
        let attempt = Attempt { service: self, live, plan, sandbox, pass: &pass, called };
        tokio::select! {
            biased;
            never = pass.keep_current(session, changes) => match never {},
            ending = attempt.run() => ending,
        }
    }

    /// For a task that was running when an earlier daemon died.
    fn salvage(&self, live: &Live) -> Ending {
        live.task.send_modify(|task| {
            task.egress.ledger.incomplete = true;
            for channel in [Channel::Stdout, Channel::Stderr] {
                *task.output_mut(channel) =
                    output::salvage(&self.folders.attempt_of(task), channel).unwrap_or_default();
            }
        });
        Ending::Interrupted
    }

    /// Stores and publishes what an attempt came to. Returns whether the task is queued again.
    async fn conclude(&self, live: &Live, ending: Ending) -> bool {
        let mut task = live.current();
        let (folders, synced) = (self.folders.clone(), task.clone());
        match blocking_if_there(folders.attempt_of(&task), move |_| folders.sync_results(&synced)).await {
            Ok(()) => apply(&mut task, ending),
            Err(error) => apply(&mut task, Ending::Faulted(error.into())),
        }
        if task.state == State::Error && live.cancel.is_cancelled() {
            (task.state, task.error) = (State::Cancelled, None);
        }
        match &task.error {
            Some(TaskError { message, .. }) if task.state == State::Error => {
                tracing::warn!(task = %task.id, attempt = task.attempt, "{message}");
            }
            _ => tracing::info!(task = %task.id, state = %task.state, "task ended"),
        }

        let again = task.state == State::Error && task.attempt <= live.plan.job.retries;
        let obsolete = if again { self.folders.attempt_of(&task) } else { self.folders.inputs_of(task.id) };
        if again {
            requeue(&mut task);
        }
        while let Err(error) = self.store.update_task(&task).await {
            tracing::error!(task = %task.id, %error, "cannot store a result");
            if self.stopping.run_until_cancelled(tokio::time::sleep(STORE_RETRY)).await.is_none() {
                return false;
            }
        }
        if let Err(error) = blocking_if_there(obsolete, remove_folder).await {
            tracing::error!(task = %task.id, %error, "cannot erase a task's files");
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
    (task.state, task.error) = match ending {
        Ending::Exited(Exit { status, out_of_memory }) => {
            match status {
                Status::Code(code) => task.exit_code = Some(code),
                Status::Signal(signal) => task.signal = Some(signal),
            }
            match status {
                Status::Code(0) => (State::Succeeded, None),
                _ if out_of_memory => (State::OutOfMemory, None),
                _ => (State::Failed, None),
            }
        }
        Ending::SandboxOutOfMemory => (State::OutOfMemory, None),
        Ending::TimedOut => (State::TimedOut, None),
        Ending::Cancelled => (State::Cancelled, None),
        Ending::NotLaunched(failure) => {
            // The exit codes are a shell's.
            let (code, exit_code) = match failure.kind {
                FailureKind::CommandNotFound => ("command_not_found", Some(127)),
                FailureKind::CommandNotExecutable => ("command_not_executable", Some(126)),
                FailureKind::WorkdirUnusable | FailureKind::Internal => ("workdir_unusable", None),
            };
            task.exit_code = exit_code;
            (State::Failed, Some(TaskError::new(code, failure.message)))
        }
        Ending::FilesNotWritten(why) => (State::Failed, Some(TaskError::new("files_not_written", why))),
        Ending::ImportFailed { error, may_pass } => {
            (if may_pass { State::Error } else { State::Failed }, Some(error))
        }
        Ending::Faulted(fault) => {
            let code = match fault {
                Fault::Start(_) => "sandbox_start_failed",
                Fault::Lost(_) => "sandbox_lost",
                Fault::Agent(_) => "agent_failed",
                Fault::Host(_) => "host_failed",
            };
            (State::Error, Some(TaskError::new(code, fault)))
        }
        Ending::Interrupted => (
            State::Error,
            Some(TaskError::new("interrupted", "the server stopped while the task was running")),
        ),
    };
}

fn requeue(task: &mut Task) {
    task.attempt += 1;
    (task.state, task.done, task.error) = (State::Queued, false, None);
    (task.started_at, task.ended_at, task.isolation.start) = (None, None, None);
    (task.stdout, task.stderr) = (Output::default(), Output::default());
    (task.artifacts, task.artifacts_omitted) = (Vec::new(), Vec::new());
    (task.timings, task.usage) = (Timings::default(), Usage::default());
}
