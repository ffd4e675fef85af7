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
use std::time::Instant;

use embercell_protocol::message::Exit;
use embercell_runtime::guest::{Fault, Guest};
use embercell_runtime::machines::Orphan;
use embercell_sys::threads::lock;
use embercell_types::record::Task;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::attempt::{Attempt, milliseconds};
use super::conclusion::Next;
use super::custody::Custody;
use super::ending::Ending;
use super::live::Live;
use super::outcome::Outcome;
use super::permits::{EgressGrant, Tokens};
use super::queue::Reservation;
use super::revocation::Standing;
use super::service::Service;
use crate::egress::{EgressSession, Journal};

/// What an attempt holds that outlasts it.
pub(super) struct Claimed {
    pub sandbox: Guest,
    pub session: EgressSession,
    pub throttle_guard: Option<AbortOnDropHandle<()>>,
}

/// Where an attempt stands when this daemon gets it.
pub(super) enum Beginning {
    /// With its tenant's standing, if it starts at once.
    Queued(Option<Standing>),
    Orphaned(Box<(Orphan, Custody)>),
    /// It was running, and its sandbox did not outlast the daemon.
    Lost,
    /// It was another node's, which was lost.
    Forsaken,
    /// It had ended, and its result is not yet stored.
    Concluded(Box<Outcome>),
}

impl Service {
    /// For a task that the store holds as queued or running.
    pub(super) fn take_charge(
        self: &Arc<Self>,
        live: Live,
        mut reservation: Reservation,
        mut beginning: Beginning,
    ) {
        let (live, service) = (Arc::new(live), Arc::clone(self));
        let id = live.task.borrow().id;
        lock(&self.live).insert(id, Arc::clone(&live));
        let attempts = async move {
            let next = loop {
                match service.advance(&live, reservation, beginning).await {
                    Next::Again => reservation = service.ticket_for(&live.current().tenant, &live.plan),
                    next => break next,
                }
                beginning = Beginning::Queued(None);
            };
            if live.task.borrow().done || next == Next::Elsewhere {
                lock(&service.live).remove(&id);
            }
            if let Some(fleet) = service.fleet.as_ref().filter(|_| next == Next::Elsewhere) {
                drop(service.follow(live.task.clone()));
                fleet.chores.notify_one();
            }
        };
        self.attempts.spawn(attempts.instrument(tracing::error_span!("task", task_id = %id)));
    }

    /// Sees one attempt through.
    async fn advance(&self, live: &Live, mut reservation: Reservation, beginning: Beginning) -> Next {
        if let Beginning::Concluded(outcome) = beginning {
            return self.deliver(live, *outcome).await;
        }
        let (mut claimed, is_orphaned) = (None, matches!(beginning, Beginning::Orphaned(_)));
        let attempt = async {
            match beginning {
                Beginning::Queued(standing) => {
                    self.attempt(live, &mut reservation, standing, &mut claimed).await
                }
                Beginning::Orphaned(found) => self.adopt(live, *found, &mut claimed).await,
                Beginning::Lost | Beginning::Concluded(_) => Ok(Ending::Interrupted),
                Beginning::Forsaken => Ok(Ending::NodeLost),
            }
        };
        let ending = self.stopping.run_until_cancelled(attempt).await.unwrap_or(Ok(Ending::Interrupted));
        let ending = ending.unwrap_or_else(Ending::Faulted);
        let is_interrupted = matches!(ending, Ending::Interrupted);
        let Some(Claimed { sandbox, session, throttle_guard }) = claimed else {
            reservation.wind_down();
            let is_left = is_interrupted && is_orphaned && self.allocator.is_leaving();
            return if is_left { Next::Nothing } else { self.conclude(live, ending).await };
        };
        if is_interrupted && sandbox.will_be_left() {
            session.suspend().await;
            return Next::Nothing;
        }
        let ending = match ending {
            _ if !sandbox.ran_out_of_memory() => ending,
            Ending::Exited(exit) => Ending::Exited(Exit { out_of_memory: true, ..exit }),
            Ending::Faulted(Fault::Lost(_) | Fault::Agent(_)) => Ending::SandboxOutOfMemory,
            other => other,
        };
        // The guest is halted and cut off before anyone hears that the task is done. Clearing up after it can wait.
        sandbox.halt();
        reservation.wind_down();
        let ledger = session.finish().await;
        live.task.send_modify(|task| task.egress.ledger.add(ledger));
        let next = self.conclude(live, ending).await;
        drop(throttle_guard);
        // A task that waits may be waiting for this sandbox's memory.
        if next == Next::Nothing && self.queue.counts(None).queued == 0 {
            sandbox.yield_cpu();
            self.pools.throttle.until_lull(tokio::time::Instant::now()).await;
        }
        sandbox.destroy().await;
        next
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
        reservation: &mut Reservation,
        standing: Option<Standing>,
        claimed: &mut Option<Claimed>,
    ) -> Result<Ending, Fault> {
        let arrive = async {
            let Task { id, tenant, resources, .. } = live.current();
            if !live.is_reserved {
                self.until_reserved(id, &tenant, resources).await?;
            }
            self.gather_for(live).await
        };
        if self.fleet.is_some() {
            match self.unless_stopped(live, arrive).await {
                Ok(Ok(true)) => {}
                // That hands it back to the fleet's queue.
                Ok(Ok(false)) => return Ok(Ending::Interrupted),
                Ok(Err(fault)) => return Err(fault),
                Err(ending) => return Ok(ending),
            }
        }
        if let Some(pull) = &live.plan.pull
            && let Err(ending) = self.unless_stopped(live, self.pull_for(live, pull)).await.flatten()
        {
            return Ok(ending);
        }
        let plan = live.settled_plan();
        let (tenant, owner, image) = {
            let task = live.task.borrow();
            (task.tenant.clone(), task.owner.clone(), task.image.clone())
        };
        let start = async {
            reservation.until_granted().await.map_err(|never| Fault::Start(never.to_string()))?;
            let (called, throttle_guard) = (Instant::now(), self.pools.throttle.join());
            live.task.send_modify(|task| {
                let waited = jiff::Timestamp::now().duration_since(task.created_at);
                task.timings.queued_ms = milliseconds(waited.try_into().unwrap_or_default());
            });
            let Standing { settings, changes } = match standing.filter(Standing::is_current) {
                Some(standing) => standing,
                None => self.standing_of(&tenant).await.map_err(|error| Fault::Host(error.to_string()))?,
            };
            self.check_still_granted(plan, &image, &settings)?;
            let grant = EgressGrant {
                service: self,
                tenant: &tenant,
                owner: &owner,
                access: &plan.access,
                tokens: Tokens::issue(&plan.access)?,
            };
            let permit = grant.first_permit(&settings).await?;
            let sandbox = self
                .pools
                .claim(&plan.profile, embercell_runtime::machines::BootSource::Image, Default::default())
                .await
                .map_err(Fault::from)?;
            let session = EgressSession::begin(
                &self.gateway,
                sandbox.network(),
                permit,
                Journal::new(sandbox.folder()),
            );
            Ok::<_, Fault>((
                Claimed { sandbox, session, throttle_guard: Some(throttle_guard.fade()) },
                grant,
                changes,
                called,
            ))
        };
        let (started, grant, changes, called) = match self.unless_stopped(live, start).await {
            Ok(started) => started?,
            Err(ending) => return Ok(ending),
        };
        let Claimed { sandbox, session, .. } = claimed.insert(started);
        let versions =
            sandbox.versions().cloned().ok_or_else(|| Fault::Host("its versions are not known".into()))?;
        live.task.send_modify(|task| {
            (task.isolation.start, task.versions) = (Some(sandbox.start()), Some(versions))
        });
        let attempt = Attempt { service: self, live, plan, sandbox, session, grant: &grant };
        grant.kept_current(session, changes, attempt.run(called)).await
    }
}
