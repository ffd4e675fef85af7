//! Gives a long-lived sandbox its machine: a new one, one from disk, or the one that an earlier daemon left.

use std::convert::Infallible;
use std::sync::Arc;

use embercell_images::Image;
use embercell_policy::Plan;
use embercell_policy::sandbox::ttl;
use embercell_protocol::message::ProcessId;
use embercell_runtime::guest::{AgentClient, ClaimError, Fault, Guest};
use embercell_runtime::machines::{BootSource, Checkpoint, Incompatible, Orphan, Restore};
use embercell_store::audit::{Actor, Event};
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking, blocking_if_there, lock};
use embercell_types::record::{TaskError, Versions};
use embercell_types::sandbox::{ResumeRequest, SandboxRecord, SandboxState};
use embercell_types::time::{now, seconds_from_now};

use super::dirs::Private;
use super::handle::{Order, Orders, Phase, Running};
use super::keeper::{Driver, ExitReason, Run, Stage};
use super::supervision::Attached;
use super::warrant::Warrant;
use crate::deadline::until;
use crate::egress::{EgressSession, Journal};
use crate::library::Puller;
use crate::task::ending::Ending;
use crate::task::permits::{EgressGrant, Tokens};
use crate::task::queue::Reservation;
use crate::task::revocation::Standing;
use crate::task::{Error, custody};

/// A machine that is ready, and is not yet on record. If it has processes, they are still frozen.
struct Prepared {
    sandbox: Guest,
    session: EgressSession,
    private: Private,
    standing: Standing,
    plan: Plan,
    versions: Versions,
    /// Absent if the guest has booted.
    attached: Option<Vec<Attached>>,
}

impl From<std::io::Error> for ExitReason {
    fn from(error: std::io::Error) -> Self {
        Fault::from(error).into()
    }
}

impl From<Incompatible> for ExitReason {
    fn from(Incompatible(why): Incompatible) -> Self {
        let error = TaskError::new("snapshot_incompatible", Error::SnapshotIncompatible(why));
        Self { state: SandboxState::Error, error: Some(error) }
    }
}

fn host_failed(error: Error) -> Fault {
    Fault::Host(error.to_string())
}

fn processes_of(attached: &[Attached]) -> Vec<ProcessId> {
    attached.iter().map(|one| one.process_handle.id).collect()
}

/// The wait for room may be long, and no caller must share it unawares.
async fn answer_while_queued(orders: &mut Orders) -> Infallible {
    let not_yet = || Error::NotRunning(SandboxState::Queued);
    while let Some(order) = orders.recv().await {
        match order {
            Order::Resume { answer, .. } | Order::Refresh(answer) => _ = answer.send(Ok(())),
            Order::Pause { answer, .. } => _ = answer.send(Err(not_yet())),
            Order::Checkpoint { answer, .. } => _ = answer.send(Err(not_yet())),
            Order::Measure(answer) => _ = answer.send(Err(not_yet())),
        }
    }
    std::future::pending().await
}

impl Driver {
    /// For a paused one.
    pub async fn queue_again(&self, request: ResumeRequest, actor: Actor) -> Result<Reservation, Error> {
        let (service, record, from_disk) = (&self.service, self.current(), request.from_disk == Some(true));
        if let Some(saved) = self.handle.dir.saved()?.filter(|saved| saved.has_memory() && !from_disk) {
            saved.check_cpu().map_err(|Incompatible(why)| Error::SnapshotIncompatible(why))?;
        }
        let ttl_seconds = ttl(request.ttl_seconds, record.lifetime.ttl_seconds, &service.config())?;
        if service.draining.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        let quotas = service.quotas_of_tenant(&record.tenant).await?;
        service.check_waiting(&record.tenant, quotas, record.resources).await?;
        let reservation = service.ticket_for(&record.tenant, &self.handle.spec().plan);
        service.check_queue_length(&record.tenant, quotas, &reservation)?;
        let queuing = service.update(&self.handle, None, |record, spec| {
            (record.state, record.error, spec.from_disk) = (SandboxState::Queued, None, from_disk);
            (record.lifetime.ttl_seconds, record.expires_at) =
                (ttl_seconds, Some(seconds_from_now(ttl_seconds)));
            Ok(Some(Event::sandbox_resumed(actor, record, from_disk)))
        });
        queuing.await.map(|()| reservation)
    }

    pub async fn start(&self, mut reservation: Reservation, is_fresh: bool, orders: &mut Orders) -> Stage {
        let (service, handle) = (&self.service, &self.handle);
        let expired = async {
            loop {
                let expires_at = handle.record.borrow().expires_at;
                until(expires_at).await;
                if handle.has_expired().await {
                    break;
                }
            }
        };
        let preparing = async {
            let (plan, image) = self.settle_plan().await?;
            let turn = async {
                let SandboxRecord { id, tenant, resources, .. } = self.current();
                service.until_reserved(id, &tenant, resources).await?;
                reservation.until_granted().await.map_err(|never| Fault::Start(never.to_string()))
            };
            tokio::select! {
                biased;
                () = service.draining.cancelled() => std::future::pending().await,
                called = turn => called?,
                () = expired => return Err(ExitReason::from(SandboxState::Expired)),
                never = answer_while_queued(orders) => match never {},
            };
            let _throttle_guard = service.pools.throttle.join();
            self.prepare(plan, image, is_fresh).await
        };
        let prepared = tokio::select! {
            biased;
            () = handle.stop.cancelled() => Err(SandboxState::Stopped.into()),
            () = service.stopping.cancelled() => return Stage::Over,
            prepared = preparing => prepared,
        };
        match prepared {
            Ok(prepared) => self.put_on_record(prepared, reservation).await,
            Err(reason) => {
                drop(reservation);
                self.fall_back(reason).await
            }
        }
    }

    /// Imports its image, if that is still to be done.
    async fn settle_plan(&self) -> Result<(Plan, Option<Image>), ExitReason> {
        let (spec, record) = (self.handle.spec(), self.current());
        let Some(pull) = &spec.plan.pull else { return Ok((spec.plan.clone(), None)) };
        let (actor, tenant, owner) = (Actor::Sandbox { sandbox: record.id }, record.tenant, record.owner);
        let puller = Puller { actor, tenant, owner, admitted_at: record.created_at };
        let report = |progress| {
            self.handle
                .record
                .send_if_modified(|record| record.importing.replace(progress) != Some(progress));
        };
        let pulled = self.service.pull_and_settle(&puller, &spec.plan, pull, &self.handle.stop, report).await;
        let (mut plan, image) = pulled.map_err(|error| Ending::of_import(&error))?;
        self.handle.record.send_modify(|record| record.importing = None);
        plan.pull = None;
        Ok((plan, Some(image)))
    }

    async fn prepare(
        &self,
        plan: Plan,
        _pulled: Option<Image>,
        is_fresh: bool,
    ) -> Result<Prepared, ExitReason> {
        let (service, record, access) = (&self.service, self.current(), self.access());
        let standing = service.standing_of(&record.tenant).await.map_err(host_failed)?;
        service.check_still_granted(&plan, &record.image, &standing.settings)?;
        let grant = |tokens| EgressGrant {
            service,
            tenant: &record.tenant,
            owner: &record.owner,
            access: &access,
            tokens,
        };
        let dir = &self.handle.dir;
        if record.saved.is_some() {
            let saved = dir.saved()?.ok_or_else(|| Fault::Start("its saved state is gone".into()))?;
            let (private, addresses) = (dir.private()?, dir.given_addresses().unwrap_or_default());
            let permit = grant(private.tokens.clone()).current_permit().await.map_err(host_failed)?;
            let (sandbox, versions, attached) = self.restore_saved(&plan, saved, is_fresh).await?;
            let journal = Journal::new(sandbox.folder()).knowing(addresses);
            let session = EgressSession::begin(&service.gateway, sandbox.network(), permit, journal);
            return Ok(Prepared { sandbox, session, private, standing, plan, versions, attached });
        }

        let grant = grant(Tokens::issue(&access)?);
        let permit = grant.first_permit(&standing.settings).await?;
        let sandbox = service
            .pools
            .claim(&plan.profile, BootSource::Image, AgentClient::default())
            .await
            .map_err(Fault::from)?;
        let session =
            EgressSession::begin(&service.gateway, sandbox.network(), permit, Journal::new(sandbox.folder()));
        let inputs = service.inputs_of(record.id).await?;
        sandbox.personalize(record.id).await?;
        service
            .provision(&sandbox, record.id, &plan, &grant.tokens, &inputs)
            .await?
            .map_err(Ending::FilesNotWritten)?;
        sandbox.make_folder(&plan.job.workdir).await?.map_err(Ending::NotLaunched)?;
        let accounts = sandbox.image().map(|image| image.accounts().clone()).unwrap_or_default();
        let private = Private { env: inputs.env, tokens: grant.tokens, accounts };
        dir.set_private(&private)?;
        let versions = service.provider.runtimes.versions(plan.profile.shape()).await?;
        Ok(Prepared { sandbox, session, private, standing, plan, versions, attached: None })
    }

    async fn restore_saved(
        &self,
        plan: &Plan,
        saved: Checkpoint,
        is_fresh: bool,
    ) -> Result<(Guest, Versions, Option<Vec<Attached>>), ExitReason> {
        let with_memory = saved.has_memory() && !self.handle.spec().from_disk;
        if with_memory && !is_fresh {
            let saved = saved.clone();
            blocking(move || Ok(saved.check_cpu().and_then(|()| saved.verify()))).await??;
        }
        let restore = Box::new(Restore { checkpoint: saved, image: self.handle.dir.image(), with_memory });
        let client = AgentClient::default();
        let attached = with_memory.then(|| self.handle.commands.reattach(&client));
        let sandbox =
            match self.service.pools.claim(&plan.profile, BootSource::Checkpoint(restore), client).await {
                Ok(sandbox) => sandbox,
                Err(ClaimError::Incompatible(why)) => return Err(why.into()),
                Err(ClaimError::Fault(fault)) => return Err(fault.into()),
            };
        let versions =
            sandbox.versions().cloned().ok_or_else(|| Fault::Host("its versions are not known".into()))?;
        self.reclaim(&sandbox, attached.as_deref().unwrap_or_default()).await?;
        Ok((sandbox, versions, attached))
    }

    /// Before any of its processes runs again.
    async fn reclaim(&self, sandbox: &Guest, attached: &[Attached]) -> Result<(), Fault> {
        tokio::try_join!(sandbox.personalize(self.id()), sandbox.keep_only(processes_of(attached))).map(drop)
    }

    async fn put_on_record(&self, prepared: Prepared, reservation: Reservation) -> Stage {
        let Prepared { sandbox, session, private, standing, plan, versions, attached } = prepared;
        let (service, clock) = (&self.service, custody::Stopwatch::begin(0, sandbox.cpu_time()));
        let (mut changes, asked) = (standing.changes, session.asked());
        let storing = async {
            reservation.mark_long_lived(sandbox.allocate_disk(self.current().resources).await?);
            Warrant { sandbox: self.id(), machine: sandbox.keep()?, run: clock }.save(sandbox.folder())?;
            let updating = service.update(&self.handle, None, |record, spec| {
                // Its egress may have been changed while it started.
                if record.egress.requested != asked {
                    changes.mark_changed();
                }
                (record.state, record.started_at) = (SandboxState::Running, Some(now()));
                (record.saved, record.paused_at, record.versions) = (None, None, Some(versions));
                record.renew();
                (record.isolation, record.workdir) = (plan.profile.isolation(), plan.job.workdir.clone());
                record.isolation.start = Some(sandbox.start());
                (spec.plan, spec.from_disk) = (plan, false);
                Ok(None)
            });
            updating.await
        };
        if let Err(error) = storing.await {
            sandbox.halt();
            drop((sandbox, session, reservation));
            return self.fall_back(host_failed(error).into()).await;
        }
        if attached.is_none() {
            self.handle.commands.begin_anew();
        }
        let running = Running::new(sandbox.client().clone(), private);
        self.open_up(Run { sandbox, session, reservation, running, changes, clock }, attached).await
    }

    /// Lets its processes run, and callers in. A failure here shows in its line, where the keeper finds it.
    async fn open_up(&self, run: Run, attached: Option<Vec<Attached>>) -> Stage {
        let (service, handle) = (&self.service, &self.handle);
        run.sandbox.stay_patient();

        *lock(&handle.tally) = Some(run.session.tally.clone());
        lock(&handle.image).take();
        if let Some(attached) = attached {
            run.sandbox.thaw().await;
            if run.running.client.has_failed() && handle.dir.saved_folder().exists() {
                // What it was to start from is the only copy of its disk.
                let fault = run.running.client.until_failed().await;
                self.wind_up(run).await.1.await;
                return self.fall_back(fault.into()).await;
            }
            attached.into_iter().for_each(|one| one.supervise(handle, &run.running, None));
        }
        service.start_main_command(handle, &run.running);
        handle.enter(Phase::Running(Arc::clone(&run.running)));
        let dir = &handle.dir;
        for stale in [dir.saved_folder(), dir.saving_folder(), service.folders.inputs_of(self.id())] {
            if let Err(error) = blocking_if_there(stale, remove_folder).await {
                tracing::error!(%error, "cannot erase a sandbox's files");
            }
        }
        Stage::Running(Box::new(run))
    }

    pub async fn adopt(&self, (reservation, orphan, warrant): (Reservation, Orphan, Warrant)) -> Stage {
        let (service, handle, record, access) = (&self.service, &self.handle, self.current(), self.access());
        let (journal, was_out_of_memory) = (Journal::recover(orphan.folder()), orphan.ran_out_of_memory());
        let (spec, client) = (handle.spec(), AgentClient::default());
        let rejoin = async {
            let (private, profile) = (handle.dir.private()?, &spec.plan.profile);
            let image =
                service.provider.image_of(profile.shape()).ok().filter(|_| !handle.dir.image().exists());
            let machine =
                orphan.adopt(&service.config()).await.map_err(|error| Fault::Lost(error.to_string()))?;
            let attached = handle.commands.reattach(&client);
            let sandbox = Guest::adopt(machine, image, profile, client).await?;
            self.reclaim(&sandbox, &attached).await?;
            Ok::<_, Fault>((sandbox, private, attached))
        };
        let (sandbox, private, attached) = match service.stopping.run_until_cancelled(rejoin).await {
            None => return Stage::Over,
            Some(Ok(rejoined)) => rejoined,
            Some(Err(fault)) => {
                handle.record.send_modify(|record| record.egress.ledger.add(journal.ledger()));
                drop(reservation);
                let ending =
                    if was_out_of_memory { Ending::SandboxOutOfMemory } else { Ending::Faulted(fault) };
                return self.fall_back(ending.into()).await;
            }
        };
        tracing::info!("adopted a running sandbox");
        let mut changes = service.access_changes.subscribe();
        let grant = EgressGrant {
            service,
            tenant: &record.tenant,
            owner: &record.owner,
            access: &access,
            tokens: private.tokens.clone(),
        };
        let permit = grant.permit_to_rejoin(&mut changes).await;
        let session = EgressSession::begin(&service.gateway, sandbox.network(), permit, journal);
        let running = Running::new(sandbox.client().clone(), private);
        let run = Run { sandbox, session, reservation, running, changes, clock: warrant.run };
        self.allocate_disk_if_possible(&run).await;
        self.open_up(run, Some(attached)).await
    }

    /// For one that has run already, and whose files must not be given up for want of space.
    pub async fn allocate_disk_if_possible(&self, run: &Run) {
        let allocated = run.sandbox.allocate_disk(self.current().resources).await;
        let unallocated =
            |error: &std::io::Error| tracing::warn!(%error, "cannot set space aside for a sandbox's disk");
        run.reservation.mark_long_lived(allocated.inspect_err(unallocated).unwrap_or(0));
    }
}
