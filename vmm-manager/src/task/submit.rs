//! Accepts a task. Once that is acknowledged, the task and its inputs are on disk.

use std::sync::Arc;

use embercell_policy::{Caller, Content, Inputs, Plan, Purpose, Refusal, queued_task};
use embercell_store::audit::Event;
use embercell_store::{Idempotency, Placement};
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking, blocking_if_there};
use embercell_types::record::{Task, Upload};
use embercell_types::request::TaskRequest;
use embercell_types::tenancy::Role;
use uuid::Uuid;

use super::admission::Admitted;
use super::build::Export;
use super::idempotency::{idempotency_of, same_request};
use super::lifecycle::Beginning;
use super::live::Live;
use super::quotas::Allowance;
use super::revocation::Standing;
use super::{Error, Service, TaskView};

impl Service {
    pub async fn submit(
        self: &Arc<Self>,
        caller: &Caller,
        request: TaskRequest,
        idempotency_key: Option<String>,
    ) -> Result<TaskView, Error> {
        let owner = caller.clone();
        let id = self.detached(|service| service.accept(owner, request, idempotency_key, None)).await?;
        self.task(caller, id).await
    }

    pub(super) async fn accept(
        self: Arc<Self>,
        mut caller: Caller,
        request: TaskRequest,
        key: Option<String>,
        build: Option<(Purpose, Arc<Export>)>,
    ) -> Result<Uuid, Error> {
        caller.require_role(Role::User)?;
        // The body may have taken long to arrive.
        let standing = self.standing_of(&caller.key.tenant).await?;
        caller.settings = standing.settings.clone();
        let idempotency = key.map(|key| idempotency_of(key, &request));
        if let Some(id) = self.made_before(&caller, idempotency.as_ref()).await? {
            return Ok(id);
        }
        self.disk.check()?;
        let image_name = embercell_policy::image_name(&request, &self.config()).to_owned();
        let (purpose, export) = build.unzip();
        let visibility = request.visibility.unwrap_or_default();
        let Admitted { mut plan, inputs, image } =
            self.admit(request, purpose.unwrap_or(Purpose::Command), &caller).await?;
        if export.is_some() {
            self.require_best_place(&caller, plan.profile.shape()).await?;
        }
        let (uploads, _allowance) = self.take_in(&caller, &mut plan, &inputs).await?;
        if self.draining.is_cancelled() {
            return Err(Error::ShuttingDown);
        }

        let task = Task { visibility, ..queued_task(&caller, &plan, image_name) };
        let (id, folders, stdin_open) = (task.id, self.folders.clone(), plan.job.stdin_open);
        let keep = async {
            if !inputs.is_empty() || stdin_open {
                let files = blocking(move || folders.save_inputs(id, inputs, &uploads, stdin_open)).await?;
                match self.fleet {
                    None => self.gather_inputs(id, &files).await?,
                    Some(_) => plan.shared_inputs = self.share_inputs(id, &files).await.map(|()| files)?,
                }
            }
            let live = Live { export, ..self.load(task.clone(), plan, image)? };
            self.enter(&caller, live, standing, idempotency.as_ref()).await
        };
        match keep.await {
            Ok(true) => {
                tracing::info!(task_id = %id, tenant = task.tenant, "task accepted");
                Ok(id)
            }
            // It failed, or a twin of this request came first.
            not_kept => {
                blocking_if_there(self.folders.inputs_of(id), remove_folder).await?;
                not_kept?;
                self.made_before(&caller, idempotency.as_ref()).await?.ok_or(Error::NotFound("task"))
            }
        }
    }

    /// Stores the task, and takes charge of it unless it goes into a fleet's queue. Returns false for a twin.
    async fn enter(
        self: &Arc<Self>,
        caller: &Caller,
        mut live: Live,
        standing: Standing,
        idempotency: Option<&Idempotency>,
    ) -> Result<bool, Error> {
        let (task, quotas, _handover) = (live.current(), self.quotas_of(caller), self.handover.lock().await);
        match standing.is_current() {
            true => self.queue.set_quotas(&task.tenant, &quotas),
            false => self.load_quotas(&task.tenant).await?,
        }
        let (mut reservation, arrival) = (
            self.ticket_for(&task.tenant, &live.plan),
            self.arrival_of(&live.plan, quotas, live.export.is_some()),
        );
        self.check_queue_length(&task.tenant, quotas, &reservation)?;
        let admitted = Event::task_admitted(caller, &task);
        let placed = self.store.tasks().insert(&task, &live.plan, idempotency, admitted, arrival).await?;
        match placed {
            Placement::Reserved | Placement::Pinned => {
                if let Some(fleet) = &self.fleet {
                    live.task.send_modify(|task| task.node = Some(fleet.id));
                    live.is_reserved = placed == Placement::Reserved;
                }
                if live.is_reserved {
                    reservation = self.queue.enter(&task.tenant, task.resources);
                }
                let standing = (!reservation.must_wait()).then_some(standing);
                self.take_charge(live, reservation, Beginning::Queued(standing));
            }
            // Before this node can claim it. A failure costs only disk space, until the next start.
            Placement::Queued => _ = blocking_if_there(self.folders.inputs_of(task.id), remove_folder).await,
            _ => {
                // The sweep would come to them, but only in an hour.
                let service = Arc::clone(self);
                self.workers.spawn(async move { service.erase_shared_inputs(task.id, &live.plan).await });
            }
        }
        Error::check_placement(placed).map(|()| placed != Placement::Duplicate)
    }

    async fn made_before(
        &self,
        caller: &Caller,
        idempotency: Option<&Idempotency>,
    ) -> Result<Option<Uuid>, Error> {
        let Some(idempotency) = idempotency else { return Ok(None) };
        same_request(self.store.tasks().made_with(caller.own(), &idempotency.key).await?, idempotency)
    }

    /// Finds the secrets and uploads that a request names. Keep the allowance until its inputs are on record.
    pub(super) async fn take_in(
        &self,
        caller: &Caller,
        plan: &mut Plan,
        inputs: &Inputs,
    ) -> Result<(Vec<Upload>, Allowance), Error> {
        self.find_secrets(caller, &plan.access).await?;
        let uploads = self.find_uploads(caller, inputs).await?;
        plan.uploads = uploads.iter().map(|upload| (upload.id, upload.size_bytes)).collect();
        Error::check_input_size(plan.input_bytes(), self.config().limits.input_mib)?;
        let mut allowance = self.allowance(&caller.key.tenant, self.quotas_of(caller)).await?;
        allowance.take(plan.request_bytes).map(|()| (uploads, allowance))
    }

    /// Each upload that `inputs` name.
    async fn find_uploads(&self, caller: &Caller, inputs: &Inputs) -> Result<Vec<Upload>, Error> {
        let mut uploads = Vec::new();
        for content in inputs.contents() {
            if let Content::Upload { id, field } = content {
                let unknown = || Refusal::invalid(field, "there is no such upload, or it expired");
                uploads.push(self.store.uploads().get(caller.own(), *id).await?.ok_or_else(unknown)?);
            }
        }
        Ok(uploads)
    }
}
