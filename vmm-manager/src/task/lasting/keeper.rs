//! One async task owns each long-lived sandbox, and alone moves it between these states.
//!
//! ```text
//!                ┌────── resume ──────┐
//!                ▼                    │
//! create ──▶ queued ──▶ running ──▶ paused
//!                └─────────┴──────────┴──▶ stopped, expired, out_of_memory, error
//! ```
//!
//! A resume that fails leads back to `paused`, with all that was saved. A pause at expiry that fails leaves it
//! `running` and held: see [`super::hold`].

use std::sync::Arc;
use std::time::Duration;

use embercell_policy::Access;
use embercell_policy::config::mib_to_bytes;
use embercell_runtime::guest::{Fault, Guest};
use embercell_runtime::machines::Orphan;
use embercell_store::audit::{Actor, Event};
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking, lock};
use embercell_types::egress::ledger::Ledger;
use embercell_types::record::{TaskError, Usage};
use embercell_types::sandbox::{OnExpiry, SandboxRecord, SandboxState, SandboxUsage};
use embercell_types::time::now;
use embercell_types::usage::Consumption;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::Instrument;

use super::handle::{Answer, Order, Orders, Phase, Running, SandboxHandle};
use super::warrant::Warrant;
use crate::deadline::until;
use crate::egress::EgressSession;
use crate::task::drain::{DRAIN_LIMIT, drain_egress};
use crate::task::ending::{Ending, Verdict};
use crate::task::permits::{EgressGrant, READ_AGAIN_AFTER};
use crate::task::queue::Reservation;
use crate::task::{Error, Service, custody};

/// A pause that fails may have written all of the memory first, so each further try waits twice as long.
const PAUSE_AGAIN_AFTER: Duration = Duration::from_secs(60);

pub struct Driver {
    pub service: Arc<Service>,
    pub handle: Arc<SandboxHandle>,
}

pub enum Stage {
    /// `is_fresh` says that this daemon has just written what it starts from.
    Queued {
        reservation: Reservation,
        is_fresh: bool,
    },
    Orphaned(Box<(Reservation, Orphan, Warrant)>),
    /// It was running, and its machine did not outlast the daemon.
    Lost,
    Running(Box<Run>),
    Paused,
    Ending(ExitReason),
    /// It has ended, or is left to the next daemon.
    Over,
}

/// A machine, from its start to its pause or its end.
pub struct Run {
    pub sandbox: Guest,
    pub session: EgressSession,
    pub reservation: Reservation,
    pub running: Arc<Running>,
    pub changes: watch::Receiver<i64>,
    pub clock: custody::Stopwatch,
}

pub struct ExitReason {
    pub state: SandboxState,
    pub error: Option<TaskError>,
}

/// What a run leaves for the record.
#[derive(Default)]
pub struct FinalUsage {
    pub ledger: Ledger,
    pub used: Consumption,
}

impl From<SandboxState> for ExitReason {
    fn from(state: SandboxState) -> Self {
        Self { state, error: None }
    }
}

impl From<Ending> for ExitReason {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::SandboxOutOfMemory => SandboxState::OutOfMemory.into(),
            other => Self { state: SandboxState::Error, error: Verdict::from(other).error },
        }
    }
}

impl From<Fault> for ExitReason {
    fn from(fault: Fault) -> Self {
        Ending::Faulted(fault).into()
    }
}

impl Run {
    fn usage(&self) -> (u64, Usage) {
        let cpu =
            self.sandbox.cpu_time().map(|now| now.saturating_sub(self.clock.cpu_before.unwrap_or_default()));
        let usage = Usage {
            cpu_ms: cpu.map(|cpu| cpu.as_millis() as u64),
            peak_memory_mib: self.sandbox.peak_memory_mib(),
        };
        (self.clock.elapsed().as_millis() as u64, usage)
    }
}

impl Driver {
    pub fn spawn(keeper: Self, mut orders: Orders, mut stage: Stage) {
        let (service, id) = (Arc::clone(&keeper.service), keeper.id());
        lock(&service.lasting.handles).insert(id, Arc::clone(&keeper.handle));
        let stages = async move {
            loop {
                stage = match stage {
                    Stage::Queued { reservation, is_fresh } => {
                        keeper.start(reservation, is_fresh, &mut orders).await
                    }
                    Stage::Orphaned(found) => keeper.adopt(*found).await,
                    Stage::Lost => keeper.fall_back(Ending::Interrupted.into()).await,
                    Stage::Running(run) => keeper.serve(*run, &mut orders).await,
                    Stage::Paused => keeper.rest(&mut orders).await,
                    Stage::Ending(reason) => keeper.end(reason, FinalUsage::default()).await,
                    Stage::Over => break,
                };
            }
        };
        service.workers.spawn(stages.instrument(tracing::error_span!("sandbox", sandbox_id = %id)));
    }

    pub fn id(&self) -> uuid::Uuid {
        self.handle.record.borrow().id
    }

    pub fn current(&self) -> SandboxRecord {
        self.handle.record.borrow().clone()
    }

    pub fn access(&self) -> Access {
        let only_shared_secrets = self.handle.spec().plan.access.only_shared_secrets;
        let record = self.handle.record.borrow();
        Access {
            asked: record.egress.requested.clone(),
            secrets: record.secrets.clone(),
            only_shared_secrets,
        }
    }

    /// Returns when to try again, if the sandbox has been cut off instead.
    async fn refresh(&self, run: &Run) -> Option<Instant> {
        let (record, access) = (self.current(), self.access());
        let tokens = run.running.private.tokens.clone();
        let grant = EgressGrant {
            service: &self.service,
            tenant: &record.tenant,
            owner: &record.owner,
            access: &access,
            tokens,
        };
        (!grant.refresh(&run.session).await).then(|| Instant::now() + READ_AGAIN_AFTER)
    }

    async fn serve(&self, mut run: Run, orders: &mut Orders) -> Stage {
        let (handle, stopping) = (Arc::clone(&self.handle), self.service.stopping.clone());
        let (mut records, mut retry_at, mut measured) = (handle.record.subscribe(), None, (0, 0));
        let mut least_idle = Duration::ZERO;
        let reason = loop {
            let (lifetime, expires_at, is_held) = {
                let record = records.borrow_and_update();
                (record.lifetime, record.expires_at, record.is_held())
            };
            self.apply_hold(&run, is_held);
            let idle = Duration::from_secs(lifetime.idle_seconds.unwrap_or(u32::MAX).into()).max(least_idle);
            let until_idle = handle.presence.borrow().until_idle(idle);
            tokio::select! {
                biased;
                () = handle.stop.cancelled() => break SandboxState::Stopped.into(),
                () = stopping.cancelled() => match run.sandbox.will_be_left() {
                    true => return self.leave(run).await,
                    false => break Ending::Interrupted.into(),
                },
                fault = run.running.client.until_failed() => match run.sandbox.ran_out_of_memory() {
                    true => break Ending::SandboxOutOfMemory.into(),
                    false => break fault.into(),
                },
                Ok(()) = run.changes.changed() => retry_at = self.refresh(&run).await,
                () = tokio::time::sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => {
                    retry_at = self.refresh(&run).await;
                }
                () = until(expires_at) => if handle.has_expired().await {
                    if lifetime.on_expiry == OnExpiry::Stop {
                        break SandboxState::Expired.into();
                    }
                    match self.save_for_pause(&run, lifetime.on_expiry == OnExpiry::Pause).await {
                        Ok(saved) => return self.finish_pause(run, saved, Actor::Host).await,
                        Err(error) => if let Err(reason) = self.hold(&error).await {
                            break reason;
                        },
                    }
                },
                Ok(()) = records.changed() => {}
                Some(order) = orders.recv() => match order {
                    Order::Pause { with_memory, actor, answer } => match self.save_for_pause(&run, with_memory).await {
                        Ok(saved) => {
                            let next = self.finish_pause(run, saved, actor).await;
                            let _ = answer.send(Ok(()));
                            return next;
                        }
                        Err(error) => _ = answer.send(Err(error)),
                    },
                    Order::Resume { request, answer, .. } => _ = answer.send(self.release(&run, request).await),
                    Order::Checkpoint { clone, with_memory, answer } => self.checkpoint_to(&run, clone, with_memory, answer).await,
                    Order::Refresh(answer) => {
                        retry_at = self.refresh(&run).await;
                        let _ = answer.send(Ok(()));
                    }
                    Order::Measure(answer) if is_held => _ = answer.send(Err(Error::Held)),
                    Order::Measure(answer) => self.measure(&run, &mut measured, answer),
                },
                () = tokio::time::sleep(until_idle), if lifetime.idle_seconds.is_some() && !is_held => if handle.doze_off(idle) {
                    match self.save_for_pause(&run, true).await {
                        Ok(saved) => return self.finish_pause(run, saved, Actor::Host).await,
                        Err(error) => {
                            tracing::warn!(%error, "cannot pause an idle sandbox");
                            least_idle = (2 * least_idle).clamp(PAUSE_AGAIN_AFTER, 64 * PAUSE_AGAIN_AFTER);
                        }
                    }
                },
            }
        };
        self.begin_to_end(reason.state);
        if matches!(reason.state, SandboxState::Stopped | SandboxState::Expired) && !self.current().is_held()
        {
            stopping.run_until_cancelled(drain_egress(&run.sandbox, &run.session, DRAIN_LIMIT)).await;
        }
        let (final_usage, gone) = self.wind_up(run).await;
        let next = self.end(reason, final_usage).await;
        gone.await;
        next
    }

    /// `before` is the run's length and its CPU time at the last measurement.
    fn measure(&self, run: &Run, before: &mut (u64, u64), answer: Answer<SandboxUsage>) {
        let ((run_ms, usage), size) = (run.usage(), self.handle.record.borrow().resources);
        let cpu_ms = usage.cpu_ms.unwrap_or(0);
        let (earlier_run_ms, earlier_cpu_ms) = std::mem::replace(before, (run_ms, cpu_ms));
        let offered_ms = run_ms.saturating_sub(earlier_run_ms).max(1) * u64::from(size.cpus);
        let cpu_percent =
            (100.0 * cpu_ms.saturating_sub(earlier_cpu_ms) as f64 / offered_ms as f64).min(100.0);
        let measures = run.sandbox.measure();
        run.running.supervisors.spawn(async move {
            let (memory_total_bytes, disk_total_bytes) =
                (mib_to_bytes(size.memory_mib), mib_to_bytes(size.disk_mib));
            let _ = answer.send(measures.await.map_err(Error::from).map(|told| {
                SandboxUsage {
                    time: now(),
                    run_ms,
                    cpu_ms,
                    peak_memory_mib: usage.peak_memory_mib,
                    cpu_percent: (cpu_percent * 100.0).round() / 100.0,
                    memory_total_bytes,
                    memory_used_bytes: told
                        .memory_total_bytes
                        .saturating_sub(told.memory_available_bytes)
                        .min(memory_total_bytes),
                    memory_cached_bytes: told.memory_cached_bytes.min(memory_total_bytes),
                    disk_total_bytes,
                    disk_used_bytes: told.disk_used_bytes.min(disk_total_bytes),
                }
            }));
        });
    }

    async fn leave(&self, Run { sandbox, session, running, .. }: Run) -> Stage {
        session.suspend().await;
        drop(sandbox);
        running.supervisors.close();
        running.supervisors.wait().await;
        Stage::Over
    }

    /// On return the guest is halted and cut off. The future resolves once the host is clear of it.
    pub async fn wind_up(&self, run: Run) -> (FinalUsage, impl Future<Output = ()> + Send + use<>) {
        self.handle.enter(Phase::InFlux);
        let ((run_ms, usage), size) = (run.usage(), self.handle.record.borrow().resources);
        let Run { sandbox, session, reservation, running, .. } = run;
        sandbox.halt();
        reservation.wind_down();
        let ledger = session.finish().await;
        lock(&self.handle.tally).take();
        let gone = sandbox.destroy();
        running.supervisors.close();
        running.supervisors.wait().await;
        let used = Consumption::of_run(run_ms, size, &usage).with_egress(&ledger);
        (FinalUsage { ledger, used }, async move {
            gone.await;
            drop(reservation);
        })
    }

    async fn rest(&self, orders: &mut Orders) -> Stage {
        let (handle, stopping) = (Arc::clone(&self.handle), self.service.stopping.clone());
        let mut records = handle.record.subscribe();
        handle.enter(Phase::Paused);
        loop {
            let expires_at = records.borrow_and_update().expires_at;
            tokio::select! {
                biased;
                () = handle.stop.cancelled() => return Stage::Ending(SandboxState::Stopped.into()),
                () = stopping.cancelled() => return Stage::Over,
                () = until(expires_at) => if handle.has_expired().await {
                    return Stage::Ending(SandboxState::Expired.into());
                },
                Ok(()) = records.changed() => {}
                Some(order) = orders.recv() => match order {
                    Order::Resume { answer, .. } if answer.is_closed() => {}
                    Order::Resume { request, actor, answer } => match self.queue_again(request, actor).await {
                        Ok(reservation) => {
                            handle.enter(Phase::InFlux);
                            let _ = answer.send(Ok(()));
                            return Stage::Queued { reservation, is_fresh: false };
                        }
                        Err(error) => _ = answer.send(Err(error)),
                    },
                    Order::Checkpoint { clone, with_memory, answer } => _ = answer.send(self.link_checkpoint_to(&clone, with_memory)),
                    Order::Pause { answer, .. } => _ = answer.send(Err(Error::NotRunning(SandboxState::Paused))),
                    Order::Refresh(answer) => _ = answer.send(Ok(())),
                    Order::Measure(answer) => _ = answer.send(Err(Error::NotRunning(SandboxState::Paused))),
                },
            }
        }
    }

    /// For one that has no machine. If it has run before and is saved, it is paused again, and loses nothing.
    pub async fn fall_back(&self, reason: ExitReason) -> Stage {
        let has_run = self.handle.record.borrow().started_at.is_some();
        let saved = self.handle.dir.saved().map(|saved| saved.map(|saved| self.described(&saved)));
        let saved = match saved {
            _ if !has_run || reason.state == SandboxState::Stopped => return Stage::Ending(reason),
            Ok(None) => return Stage::Ending(reason),
            Ok(saved) => saved,
            // It may be readable again later.
            Err(_) => self.current().saved,
        };
        let no_room = || TaskError::new("no_room", "no room came free for it within its ttl_seconds");
        let error = Some(reason.error.unwrap_or_else(no_room));
        let pause = |record: &mut SandboxRecord| {
            (record.saved, record.error) = (saved.clone(), error.clone());
            record.mark_paused();
            Some(Event::sandbox_paused(Actor::Host, record))
        };
        if self.service.update_with_retry(&self.handle, None, pause).await {
            Stage::Paused
        } else {
            Stage::Over
        }
    }

    /// From now on, calls and commands are told how it ended, and not that its guest was lost.
    fn begin_to_end(&self, state: SandboxState) {
        self.handle.ending.get_or_init(|| state);
        self.handle.enter(Phase::InFlux);
        self.handle.commands.write_off(|| Ending::of_sandbox(state));
    }

    async fn end(&self, ExitReason { state, error }: ExitReason, final_usage: FinalUsage) -> Stage {
        let (service, handle, id) = (&self.service, &self.handle, self.id());
        match &error {
            Some(TaskError { message, .. }) => tracing::warn!("{message}"),
            None => tracing::info!(%state, "sandbox ended"),
        }
        service.metrics.note_sandbox_end(state);
        self.begin_to_end(state);
        // So that the log has its commands before its end.
        let _ = service.audit_commands().await;
        let actor =
            handle.stopped_by.get().filter(|_| state == SandboxState::Stopped).unwrap_or(&Actor::Host);
        let end = |record: &mut SandboxRecord| {
            record.end(state, error.clone());
            record.egress.ledger.add(final_usage.ledger.clone());
            Some(Event::sandbox_ended(actor.clone(), record))
        };
        if service.update_with_retry(handle, Some(&final_usage.used), end).await {
            let (dir, inputs) = (handle.dir.clone(), service.folders.inputs_of(id));
            if let Err(error) = blocking(move || dir.clear_out().and(remove_folder(&inputs))).await {
                tracing::error!(%error, "cannot erase a sandbox's files");
            }
            lock(&service.lasting.handles).remove(&id);
            lock(&handle.image).take();
            handle.enter(Phase::Ended);
        }
        Stage::Over
    }
}
