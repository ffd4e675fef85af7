//! Accepts long-lived sandboxes, and takes over those that an earlier daemon left.

use std::collections::BTreeSet;
use std::sync::Arc;

use embercell_images::Image;
use embercell_policy::sandbox::{self, SandboxSpec};
use embercell_policy::{Caller, Purpose, queued_record};
use embercell_runtime::guest::Fault;
use embercell_runtime::machines::Orphan;
use embercell_store::audit::Event;
use embercell_store::{Idempotency, SandboxRow};
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking, lock};
use embercell_types::sandbox::{SandboxRecord, SandboxRequest, SandboxState};
use embercell_types::tenancy::Role;
use uuid::Uuid;

use super::SandboxView;
use super::keeper::{Driver, Stage};
use crate::task::admission::Admitted;
use crate::task::idempotency::{idempotency_of, same_request};
use crate::task::queue::Reservation;
use crate::task::{Error, Service};

/// One that is admitted, and has all its files on disk.
pub struct NewSandbox {
    pub record: SandboxRecord,
    pub spec: SandboxSpec,
    pub image: Option<Image>,
    /// This daemon has just written the saved state that it starts from.
    pub is_fresh: bool,
}

impl Service {
    pub async fn create_sandbox(
        self: &Arc<Self>,
        caller: &Caller,
        request: SandboxRequest,
        idempotency_key: Option<String>,
    ) -> Result<SandboxView, Error> {
        let owner = caller.clone();
        let id = self.detached(|service| service.accept_sandbox(owner, request, idempotency_key)).await?;
        // A repeat may find that another node made it.
        self.require_here(id).await?;
        self.sandbox(caller, id).await
    }

    async fn accept_sandbox(
        self: Arc<Self>,
        mut caller: Caller,
        request: SandboxRequest,
        key: Option<String>,
    ) -> Result<Uuid, Error> {
        caller.require_role(Role::User)?;
        // The body may have taken long to arrive.
        caller.settings = self.settings_of(&caller.key.tenant).await?;
        let idempotency = key.map(|key| idempotency_of(key, &request));
        let made_before = async || match &idempotency {
            Some(given) => {
                same_request(self.store.sandboxes().made_with(caller.own(), &given.key).await?, given)
            }
            None => Ok(None),
        };
        if let Some(id) = made_before().await? {
            return Ok(id);
        }
        self.disk.check()?;
        let (mut new_sandbox, _allowance) = match &request.snapshot {
            Some(snapshot) => (self.clone_of_snapshot(&caller, snapshot, &request).await?, None),
            None => {
                let task = sandbox::as_task(&request)?;
                let image_name = embercell_policy::image_name(&task, &self.config()).to_owned();
                let Admitted { mut plan, inputs, image } =
                    self.admit(task, Purpose::Command, &caller).await?;
                let lifetime = sandbox::lifetime(&request, plan.profile.shape(), &self.config())?;
                self.require_best_place(&caller, plan.profile.shape()).await?;
                if !sandbox::has_main_command(&request) {
                    plan.job.argv.clear();
                }
                let (uploads, allowance) = self.take_in(&caller, &mut plan, &inputs).await?;
                let record = queued_record(&caller, &plan, image_name, lifetime);
                if !inputs.is_empty() {
                    let (id, folders) = (record.id, self.folders.clone());
                    let files = blocking(move || folders.save_inputs(id, inputs, &uploads, false)).await?;
                    self.gather_inputs(id, &files).await?;
                }
                let spec = SandboxSpec { plan, from_disk: false };
                (NewSandbox { record, spec, image, is_fresh: false }, Some(allowance))
            }
        };
        new_sandbox.record.visibility = request.visibility.unwrap_or_default();
        let id = new_sandbox.record.id;
        match self.enroll(&caller, vec![new_sandbox], idempotency.as_ref()).await? {
            true => {
                tracing::info!(sandbox_id = %id, tenant = caller.key.tenant, "sandbox accepted");
                Ok(id)
            }
            // A twin of this request came first.
            false => made_before().await?.ok_or(Error::NotFound("sandbox")),
        }
    }

    /// All or none, of the caller's tenant. Returns false if the idempotency key is taken.
    pub(super) async fn enroll(
        self: &Arc<Self>,
        caller: &Caller,
        mut new_sandboxes: Vec<NewSandbox>,
        idempotency: Option<&Idempotency>,
    ) -> Result<bool, Error> {
        new_sandboxes.iter_mut().for_each(|one| one.record.node = self.fleet.as_ref().map(|fleet| fleet.id));
        let dirs: Vec<_> = new_sandboxes.iter().map(|one| self.lasting.dirs.of(one.record.id)).collect();
        let inputs: Vec<_> = new_sandboxes.iter().map(|one| self.folders.inputs_of(one.record.id)).collect();
        let enrolling = async {
            if self.draining.is_cancelled() {
                return Err(Error::ShuttingDown);
            }
            let mut tickets = Vec::new();
            {
                let _handover = self.handover.lock().await;
                self.load_quotas(&caller.key.tenant).await?;
                for NewSandbox { record, spec, .. } in &new_sandboxes {
                    let reservation = self.ticket_for(&record.tenant, &spec.plan);
                    self.check_queue_length(&record.tenant, self.quotas_of(caller), &reservation)?;
                    tickets.push(reservation);
                }
            }
            // A machine does not outlast a power cut, but what waits in the queue must.
            let arrival = new_sandboxes
                .first()
                .and_then(|one| self.arrival_of(&one.spec.plan, self.quotas_of(caller), true));
            if arrival.map_or(tickets.iter().any(Reservation::must_wait), |arrival| !arrival.has_capacity) {
                let dirs = dirs.clone();
                blocking(move || dirs.iter().filter(|dir| dir.0.exists()).try_for_each(|dir| dir.sync()))
                    .await?;
            }
            let _handover = self.handover.lock().await;
            let rows = new_sandboxes.iter().map(|NewSandbox { record, spec, .. }| {
                (SandboxRow { record, spec, output_bytes: 0 }, Event::sandbox_admitted(caller, record))
            });
            let rows = rows.collect();
            let placed = self.store.sandboxes().insert(rows, idempotency, arrival).await?;
            if placed.is_refusal() {
                return Error::check_placement(placed).map(|()| false);
            }
            for (NewSandbox { record, spec, image, is_fresh }, reservation) in
                new_sandboxes.into_iter().zip(tickets)
            {
                self.take_charge_of(record, spec, image, Stage::Queued { reservation, is_fresh });
            }
            Ok(true)
        };
        let outcome = enrolling.await;
        if !matches!(outcome, Ok(true)) {
            let mut folders = dirs.into_iter().map(|dir| dir.0).chain(inputs);
            blocking(move || folders.try_for_each(|folder| remove_folder(&folder))).await?;
        }
        outcome
    }

    fn take_charge_of(
        self: &Arc<Self>,
        record: SandboxRecord,
        spec: SandboxSpec,
        image: Option<Image>,
        stage: Stage,
    ) {
        let (handle, orders) = self.open_handle(record, spec);
        *lock(&handle.image) = image;
        Driver::spawn(Driver { service: Arc::clone(self), handle }, orders, stage);
    }

    /// For one whose row was stored although its creation seemed to fail, and whose files are gone.
    pub(in crate::task) async fn end_stray_sandbox(self: &Arc<Self>, id: Uuid) -> Result<(), Error> {
        let found = self.store.sandboxes().get(Caller::host().scope(), id).await?;
        if let Some((record, spec)) = found.filter(|(record, _)| !record.done) {
            let fault = Fault::Host("the database went away as it was created".into());
            self.take_charge_of(record, spec, None, Stage::Ending(fault.into()));
        }
        Ok(())
    }

    /// Other nodes may have ended some of this one's `all` while it was away, and could not erase their files.
    pub(in crate::task) async fn clear_out_written_off(
        &self,
        all: BTreeSet<String>,
        unfinished: &[(SandboxRecord, SandboxSpec)],
    ) -> Result<(), Error> {
        for id in all.iter().filter_map(|id| id.parse::<Uuid>().ok()) {
            let dir = self.lasting.dirs.of(id);
            let has_leftovers = dir.private().is_ok() && unfinished.iter().all(|(record, _)| record.id != id);
            if has_leftovers && self.store.sandboxes().get(Caller::host().scope(), id).await?.is_some() {
                dir.clear_out()?;
            }
        }
        Ok(())
    }

    pub(in crate::task) fn take_over_sandboxes(
        self: &Arc<Self>,
        unfinished: Vec<(SandboxRecord, SandboxSpec)>,
    ) {
        for (record, spec) in unfinished {
            let stage = match (record.state, lock(&self.lasting.warrants).remove(&record.id)) {
                (SandboxState::Queued, _) => Stage::Queued {
                    reservation: self.ticket_for(&record.tenant, &spec.plan),
                    is_fresh: false,
                },
                (SandboxState::Paused, _) => Stage::Paused,
                (_, None) => Stage::Lost,
                (_, Some(warrant)) => {
                    let orphan = Orphan::claim(&self.allocator, warrant.machine.clone());
                    Stage::Orphaned(Box::new((
                        self.queue.seat(&record.tenant, record.resources),
                        orphan,
                        warrant,
                    )))
                }
            };
            self.take_charge_of(record, spec, None, stage);
        }
    }
}
