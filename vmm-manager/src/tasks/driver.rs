//! One async task, its driver, owns each Embercell task and alone moves it between these states.
//!
//! ```text
//!             ┌────────── error, with a retry left ──────────┐
//!             ▼                                              │
//! submit ▶ queued ── resources, instance, files ─▶ running ──┴▶ succeeded, failed, timed_out,
//!             │                                                 out_of_memory, cancelled, error
//!             └▶ cancelled; failed (no image, files not written); error (no instance)
//! ```
//!
//! When the daemon stops, a queued task stays queued. A running one is left to the next daemon, or ends as `error`.
//!
//! A future is as large as its largest step. Every step but the wait in the queue is boxed by [`step`], so that a
//! queued task does not hold the memory of a running one.

use std::sync::Arc;

use embercell_policy::ImageFacts;
use embercell_protocol::message::Exit;
use embercell_runtime::guest::{AgentClient, Fault};
use embercell_store::audit::Actor;
use embercell_sys::files::remove_folder;
use embercell_sys::threads::blocking_if_exists;
use embercell_types::record::Task;
use embercell_types::time::now;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;

use super::attempt::{Attempt, Pipes, milliseconds};
use super::live::Live;
use super::results::{Next, Results};
use super::table::TaskTable;
use crate::cluster::Outcome;
use crate::error::Error;
use crate::images::Puller;
use crate::instance::{Ending, FinalUsage, Instance, Instances, Lost, Orphan, Workload};
use crate::scheduler::{Reservation, Scheduler};
use crate::tenants::TenantWatch;

/// Where an attempt stands when this daemon gets it.
pub(super) enum Beginning {
    /// With its tenant's settings, if it starts at once.
    Queued(Option<Box<TenantWatch>>),
    /// An earlier daemon left it running.
    Orphaned(Box<Orphan>),
    /// It was running, and its instance is gone, with the earlier daemon or with its node.
    Ended(Box<Ending>),
    /// It had ended, and its result is not yet stored.
    Concluded(Box<Outcome>),
}

/// What the drivers of all tasks share.
pub struct Drivers {
    pub(super) table: Arc<TaskTable>,
    /// It has one entry for each driver.
    pub(super) running: TaskTracker,
    results: Results,
    instances: Arc<Instances>,
    scheduler: Arc<Scheduler>,
}

impl Drivers {
    pub fn new(
        table: Arc<TaskTable>,
        results: Results,
        instances: Arc<Instances>,
        scheduler: Arc<Scheduler>,
    ) -> Arc<Self> {
        Arc::new(Self { table, running: TaskTracker::new(), results, instances, scheduler })
    }

    /// For a task that the store has as queued or running.
    pub(super) fn spawn(self: &Arc<Self>, mut live: Live, reservation: Reservation, beginning: Beginning) {
        self.table.share_env(&mut live.plan);
        let live = Arc::new(live);
        self.table.live.insert(live.id(), Arc::clone(&live));
        self.running.spawn(Arc::clone(self).drive(live, reservation, beginning));
    }

    async fn drive(self: Arc<Self>, live: Arc<Live>, reservation: Reservation, beginning: Beginning) {
        let cluster = &self.results.cluster;
        let mut next = match beginning {
            Beginning::Queued(tenant) => self.queue_and_run(&live, reservation, tenant).await,
            Beginning::Orphaned(orphan) => step(&live, self.reattach(&live, reservation, *orphan)).await,
            Beginning::Ended(ending) => self.end_without_instance(&live, reservation, *ending).await,
            Beginning::Concluded(outcome) => {
                drop(reservation);
                step(&live, self.results.deliver(&live, *outcome)).await
            }
        };
        while next == Next::Retry {
            let reservation = cluster.enter_accepted(&live.current().tenant, &live.plan);
            next = self.queue_and_run(&live, reservation, None).await;
        }
        if live.task.borrow().done || next == Next::Elsewhere {
            self.table.live.remove(live.id());
        }
        if next == Next::Elsewhere {
            // Callers may still be watching this copy of the record.
            drop(Arc::clone(cluster).follow(live.task.clone(), Arc::clone(&self.table) as _));
            // This node may have claimed it again already.
            cluster.request_review();
        }
    }

    async fn queue_and_run(
        &self,
        live: &Live,
        mut reservation: Reservation,
        tenant: Option<Box<TenantWatch>>,
    ) -> Next {
        let wait = async {
            step(live, self.prepare(live)).await?;
            reservation.until_granted().await.map_err(|never| Ending::from(Fault::Start(never.to_string())))
        };
        let rest = match self.unless_stopped(live, wait).await {
            Ok(()) => step(live, self.run(live, reservation, tenant.map(|tenant| *tenant))),
            Err(ending) => self.end_without_instance(live, reservation, ending),
        };
        rest.await
    }

    /// For a step that a queued task can give up. The error is how its attempt then ends. It takes `work` by value,
    /// so that all which that holds is freed before the task ends.
    async fn unless_stopped<T>(
        &self,
        live: &Live,
        work: impl Future<Output = Result<T, Ending>>,
    ) -> Result<T, Ending> {
        tokio::select! {
            biased;
            () = live.cancel.cancelled() => Err(Ending::Cancelled),
            () = self.results.shutdown.draining.cancelled() => Err(Ending::Interrupted),
            outcome = work => outcome,
        }
    }

    /// Gets all that the task needs before it can wait for this host's resources: its quota, its inputs and its image.
    async fn prepare(&self, live: &Live) -> Result<(), Ending> {
        let Task { id, tenant, owner, resources, created_at, .. } = live.current();
        if !live.is_reserved {
            self.results.cluster.reserve_quota(id, &tenant, resources).await?;
        }
        self.fetch_files(live).await?;
        let Some(pull) = &live.plan.pull else { return Ok(()) };

        let puller = Puller { actor: Actor::Task { task: id }, tenant, owner, admitted_at: created_at };
        let report = |progress| {
            _ = live.task.send_if_modified(|task| task.importing.replace(progress) != Some(progress))
        };
        let pulled = self.instances.images.pull(&puller, &live.plan, pull, &live.cancel, report).await;
        let (plan, image) = pulled.map_err(|error| {
            if live.cancel.is_cancelled() { Ending::Cancelled } else { Ending::of_import(&error) }
        })?;
        live.task.send_modify(|task| (task.importing, task.isolation) = (None, plan.profile.isolation()));
        live.image.get_or_init(|| image);
        live.settled.get_or_init(|| plan.into());
        Ok(())
    }

    /// Fetches the image and the inputs of a task that another node admitted.
    async fn fetch_files(&self, live: &Live) -> Result<(), Ending> {
        let blobs = &self.results.blobs;
        let image = || async {
            if live.plan.pull.is_none() && live.image.get().is_none() {
                let image = self
                    .instances
                    .images
                    .current()
                    .shared
                    .fetch_any(live.plan.profile.shape().image_digest())
                    .await?;
                image.map(|image| live.image.get_or_init(|| image));
            }
            Ok(())
        };
        let fetch = || async {
            tokio::try_join!(image(), async { Ok::<_, Error>(live.fetch_inputs(blobs).await?) }).map(drop)
        };
        let fetched = if live.plan.is_movable() {
            blobs.note_outage(fetch().await)
        } else {
            blobs.despite_outages(fetch).await
        };
        fetched.map_err(|error| match error {
            // This ending hands it back to the fleet's queue, since another node may reach the bucket.
            Error::Outage(_) => Ending::Interrupted,
            _ => {
                // The cause names the bucket, so the task's owner must not see it.
                tracing::error!(%error, "cannot fetch what a task needs");
                Fault::Host("its image or its inputs could not be fetched; the server's log says why".into())
                    .into()
            }
        })
    }

    async fn run(&self, live: &Live, reservation: Reservation, tenant: Option<TenantWatch>) -> Next {
        let granted_at = Instant::now();
        let throttle_guard = self.instances.pools.throttle.join();
        live.task.send_modify(|task| {
            task.timings.queued_ms =
                milliseconds(now().duration_since(task.created_at).try_into().unwrap_or_default())
        });

        let start = self.instances.start(workload_of(live), live.settled_plan(), reservation, tenant, None);
        let mut instance = match self.unless_stopped(live, start).await {
            Ok(instance) => instance,
            Err(ending) => {
                drop(throttle_guard);
                return self.results.conclude(live, ending).await;
            }
        };
        let throttle_guard = throttle_guard.end_after_head_start();
        live.task.send_modify(|task| {
            task.isolation.start = Some(instance.guest.start());
            task.versions = instance.guest.versions().cloned();
        });
        let ending = self
            .results
            .shutdown
            .stopping
            .run_until_cancelled(self.attempt(live, &mut instance).run(granted_at))
            .await;
        self.finish(live, instance, ending, Some(throttle_guard)).await
    }

    /// Goes on with an attempt from the start of its command, which the earlier daemon may or may not have sent.
    async fn reattach(&self, live: &Live, reservation: Reservation, orphan: Orphan) -> Next {
        let shutdown = &self.results.shutdown;
        let reattach = async {
            let task = live.current();
            let image = self.instances.provider.image_of(live.plan.profile.shape())?;
            if let Some(pull) = &live.plan.pull {
                let settled = live.plan.clone().with_image(&ImageFacts::of_pulled(pull, image.accounts()));
                let settled = settled.map_err(|refusal| Fault::Host(refusal.to_string()))?;
                live.settled.get_or_init(|| settled.into());
            }
            blocking_if_exists(self.results.folders.artifacts_of(&task), remove_folder).await?;

            let client = AgentClient::default();
            let (control, outputs) = client
                .known_process(orphan.record.run.process, [task.stdout.size_bytes, task.stderr.size_bytes]);
            let pipes = Pipes { stdin: control.resume_stdin(), control, outputs };
            let agent = (client, vec![pipes.control.id]);
            match self
                .instances
                .reattach(workload_of(live), live.settled_plan(), Some(image), reservation, orphan, agent)
                .await
            {
                Ok(instance) => Ok((instance, pipes)),
                Err(Lost { ending, ledger }) => {
                    live.task.send_modify(|task| task.egress.ledger.add(ledger));
                    Err(ending)
                }
            }
        };
        let (mut instance, pipes) = match shutdown.stopping.run_until_cancelled(reattach).await {
            Some(Ok(reattached)) => reattached,
            None if shutdown.is_leaving() => return Next::Nothing,
            None => return self.results.conclude(live, Ending::Interrupted).await,
            Some(Err(ending)) => return self.results.conclude(live, ending).await,
        };
        tracing::info!("adopted a running task");
        let ending =
            shutdown.stopping.run_until_cancelled(self.attempt(live, &mut instance).resume(pipes)).await;
        self.finish(live, instance, ending, None).await
    }

    fn attempt<'a>(&'a self, live: &'a Live, instance: &'a mut Instance) -> Attempt<'a> {
        let Results { config, store, folders, .. } = &self.results;
        Attempt { config, store, folders, live, plan: live.settled_plan(), instance }
    }

    /// `ending` is absent if the daemon is stopping.
    async fn finish(
        &self,
        live: &Live,
        instance: Instance,
        ending: Option<Result<Ending, Fault>>,
        throttle_guard: Option<AbortOnDropHandle<()>>,
    ) -> Next {
        let ending = match ending {
            None if instance.guest.will_be_left() => {
                instance.detach().await;
                return Next::Nothing;
            }
            None => Ending::Interrupted,
            Some(ending) => match ending.unwrap_or_else(Ending::Faulted) {
                ending if !instance.guest.ran_out_of_memory() => ending,
                Ending::Exited(exit) => Ending::Exited(Exit { out_of_memory: true, ..exit }),
                Ending::Faulted(Fault::Lost(_) | Fault::Agent(_)) => Ending::SandboxOutOfMemory,
                other => other,
            },
        };
        // The guest is halted and cut off before anyone hears that the task is done. Clearing up after it can wait.
        let (FinalUsage { ledger, .. }, halted) = instance.halt().await;
        live.task.send_modify(|task| task.egress.ledger.add(ledger));
        let next = self.results.conclude(live, ending).await;
        drop(throttle_guard);
        // A queued task may be waiting for this instance's memory.
        if next == Next::Nothing && self.scheduler.counts(None).queued == 0 {
            halted.yield_cpu();
            self.instances.pools.throttle.until_lull(Instant::now()).await;
        }
        halted.destroy().await;
        next
    }

    fn end_without_instance<'a>(
        &'a self,
        live: &'a Live,
        reservation: Reservation,
        ending: Ending,
    ) -> BoxFuture<'a, Next> {
        drop(reservation);
        step(live, self.results.conclude_in_turn(live, ending))
    }
}

/// Boxes one step of a driver, and names the task in its log lines.
fn step<'a, T>(live: &Live, work: impl Future<Output = T> + Send + 'a) -> BoxFuture<'a, T> {
    Box::pin(work.instrument(live.span()))
}

fn workload_of(live: &Live) -> Workload {
    let task = live.task.borrow();
    Workload {
        id: task.id,
        tenant: task.tenant.clone(),
        owner: task.owner.clone(),
        image_name: task.image.clone(),
        access: live.plan.access.clone(),
    }
}
