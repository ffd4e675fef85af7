//! Runs imports. One that the daemon's end cuts short leaves nothing behind, and is not taken up again.

use std::sync::Arc;
use std::time::Duration;

use embercell_images::progress::ImportProgress;
use embercell_images::rejection::Cause;
use embercell_policy::{Caller, ImportPlan, ImportSource, Refusal};
use embercell_store::{Idempotency, Store};
use embercell_types::image::{Import, ImportRequest, ImportState, NamedImage};
use embercell_types::oci::Stage;
use embercell_types::record::{Page, TaskError};
use embercell_types::tenancy::Role;
use embercell_types::time::now;
use jiff::SignedDuration;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::build::Build;
use crate::cluster::{Cluster, ImportRecords, Location, Routed};
use crate::error::Error;
use crate::idempotency::{idempotency_of, same_request};
use crate::images::{Assembled, Images, Material};
use crate::keyed_semaphore::KeyedSemaphore;
use crate::quotas::QuotaEnforcer;
use crate::shutdown::Shutdown;
use crate::table::Table;
use crate::tasks::Tasks;
use crate::uploads::Uploads;

/// For each tenant.
const MAX_UNFINISHED: u32 = 16;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(1);

pub struct Imports {
    pub(crate) store: Store,
    pub(crate) shutdown: Shutdown,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) records: Box<dyn ImportRecords>,
    pub(crate) quotas: Arc<QuotaEnforcer>,
    pub(crate) images: Arc<Images>,
    pub(crate) uploads: Arc<Uploads>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) jobs: ImportJobs,
}

/// The imports that this daemon runs. One whose end could not be stored stays here until it expires.
pub(crate) struct ImportJobs {
    all: Table<Job>,
    /// By tenant, so that concurrent requests cannot pass its limit together.
    accepting: KeyedSemaphore,
}

impl Default for ImportJobs {
    fn default() -> Self {
        Self { all: Table::default(), accepting: KeyedSemaphore::new(1) }
    }
}

struct Job {
    import: watch::Sender<Import>,
    progress: Arc<ImportProgress>,
    cancel: CancellationToken,
}

impl Job {
    fn current(&self) -> Import {
        Import { progress: self.progress.current(), ..self.import.borrow().clone() }
    }
}

impl Imports {
    /// If it returns an id, [`Self::get`] can answer for it here.
    pub async fn begin(
        self: &Arc<Self>,
        caller: &Caller,
        request: ImportRequest,
        key: Option<String>,
    ) -> Result<Routed<Uuid>, Error> {
        let id = match self.shutdown.detached(Arc::clone(self).accept(caller.clone(), request, key)).await? {
            Routed::Here(id) => id,
            elsewhere => return Ok(elsewhere),
        };
        // A repeated request may find that another node runs it.
        Ok(self.locate(caller, id).await?.map(|()| id))
    }

    async fn made_before(
        &self,
        caller: &Caller,
        idempotency: Option<&Idempotency>,
    ) -> Result<Option<Uuid>, Error> {
        let Some(idempotency) = idempotency else { return Ok(None) };
        same_request(self.records.made_with(caller.own(), &idempotency.key).await?, idempotency)
    }

    async fn accept(
        self: Arc<Self>,
        caller: Caller,
        request: ImportRequest,
        key: Option<String>,
    ) -> Result<Routed<Uuid>, Error> {
        let tenant = caller.key.tenant.clone();
        let images = self.images.current();
        let idempotency = key.map(|key| idempotency_of(key, &request));
        let upload = request.upload.clone();
        let plan = ImportPlan::admit(request, upload.is_some(), &caller, images.registries())?;

        let _accepting = self.jobs.accepting.take(&tenant).await;
        if let Some(id) = self.made_before(&caller, idempotency.as_ref()).await? {
            return Ok(Routed::Here(id));
        }
        if self.records.count_unfinished(&tenant).await? >= MAX_UNFINISHED.into() {
            return Err(Error::OverQuota { name: "imports", quota: MAX_UNFINISHED });
        }
        if let Some(name) = plan.name.as_ref().filter(|_| plan.tenant.is_some()) {
            images.check_name(&caller, name, plan.visibility).await?;
        }
        self.shutdown.check_accepting()?;

        let cancel = self.shutdown.stopping.child_token();
        let quota = self.quotas.of(&caller).stored_mib.filter(|_| plan.tenant.is_some());
        let progress = images.import_progress(quota, cancel.child_token());
        let (material, build) = match (upload, &plan.source) {
            (Some(id), _) => {
                let unknown = || Refusal::invalid("upload", "there is no such upload, or it expired");
                let file = self.uploads.open(&caller, id.parse().map_err(|_| unknown())?).await?;
                (Material::File(file.ok_or_else(unknown)?), None)
            }
            (None, ImportSource::Build(request)) => {
                progress.enter(Stage::Building);
                match Build::begin(&self.tasks, &images, &caller, &plan, *request.clone(), &progress).await? {
                    Routed::Here(build) => (Material::None, Some(build)),
                    Routed::Elsewhere(node) => return Ok(Routed::Elsewhere(node)),
                }
            }
            (None, _) => (Material::None, None),
        };
        let id = Uuid::now_v7();
        let import = Import {
            id,
            tenant,
            owner: caller.key.owner.clone(),
            state: ImportState::Running,
            done: false,
            progress: progress.current(),
            task: build.as_ref().map(|build| build.task),
            image: None,
            error: None,
            created_at: now(),
            ended_at: None,
        };

        let _id_lock = self.jobs.all.lock_id(id).await;
        let stored = self.records.insert(&import, idempotency.as_ref()).await;
        if !matches!(stored, Ok(true)) {
            build.inspect(|build| self.tasks.abort(build.task));
            stored?;
            return self
                .made_before(&caller, idempotency.as_ref())
                .await?
                .map(Routed::Here)
                .ok_or(Error::NotFound("import"));
        }
        let job = Arc::new(Job { import: watch::Sender::new(import), progress, cancel });
        self.jobs.all.insert(id, Arc::clone(&job));
        let imports = Arc::clone(&self);
        self.shutdown.workers.spawn(async move {
            let outcome = imports.run(&caller, &plan, material, build, &job).await;
            imports.conclude(&job, outcome).await;
        });
        Ok(Routed::Here(id))
    }

    async fn run(
        &self,
        caller: &Caller,
        plan: &ImportPlan,
        mut material: Material,
        build: Option<Build>,
        job: &Job,
    ) -> Result<Result<NamedImage, TaskError>, Error> {
        if let Some(build) = &build {
            match build.finish(&self.tasks, caller, &job.progress, &self.shutdown).await? {
                Ok(built) => material = built,
                Err(error) => return Ok(Err(error)),
            }
        }
        let permit = job.cancel.run_until_cancelled(self.images.permit_to_unpack(&caller.key.tenant)).await;
        let _permit = permit.ok_or(Error::ShuttingDown)?;
        let Assembled { named, image } =
            self.images.current().assemble(caller, plan, material, &job.progress).await?;
        // Keys are deleted with their tenant, so this also tells a new tenant of the same name from the old.
        if self.store.keys().get(caller.key.id).await?.is_none_or(|key| key.revoked_at.is_some()) {
            return Err(Cause::Interrupted.because("its key was revoked").into());
        }
        let _allowance = match &plan.tenant {
            Some(tenant) => {
                self.images
                    .charge_for(tenant, &image, self.images.current().bytes_freed_by(&named).await?)
                    .await?
            }
            None => None,
        };
        self.images.current().put_name(caller, &named, &image).await?;
        Ok(Ok(named))
    }

    async fn conclude(&self, job: &Job, outcome: Result<Result<NamedImage, TaskError>, Error>) {
        let outcome = outcome.unwrap_or_else(|error| Err(error.in_record()));
        // That is the image that it replaced, or the one that it made and could not name.
        self.images.collect().await;
        let mut import = Import { done: true, ended_at: Some(now()), ..job.current() };
        match outcome {
            Ok(named) => (import.state, import.image) = (ImportState::Succeeded, Some(named)),
            Err(_) if job.cancel.is_cancelled() && !self.shutdown.stopping.is_cancelled() => {
                import.state = ImportState::Cancelled
            }
            Err(error) => (import.state, import.error) = (ImportState::Failed, Some(error)),
        }
        match self.records.end(&import).await {
            Ok(()) => self.jobs.all.remove(import.id),
            Err(error) => tracing::warn!(%error, "cannot store an import's end"),
        }
        tracing::info!(import_id = %import.id, state = %import.state, "import ended");
        job.import.send_replace(import);
    }

    async fn job(&self, caller: &Caller, id: Uuid) -> Option<Arc<Job>> {
        self.jobs.all.find(id).await.filter(|job| {
            let import = job.import.borrow();
            caller.scope().contains(&import.tenant, &import.owner)
        })
    }

    async fn stored(&self, caller: &Caller, id: Uuid) -> Result<Import, Error> {
        self.records.list(caller.scope(), Some(id), None, 1).await?.pop().ok_or(Error::NotFound("import"))
    }

    /// Until an import is done, only the node that runs it can answer for it.
    pub async fn locate(&self, caller: &Caller, id: Uuid) -> Result<Location, Error> {
        if self.job(caller, id).await.is_some() || self.stored(caller, id).await?.done {
            return Ok(Routed::Here(()));
        }
        self.cluster.locate(id).await
    }

    /// Waits up to `wait` for it to be done.
    pub async fn get(&self, caller: &Caller, id: Uuid, wait: Duration) -> Result<Import, Error> {
        let Some(job) = self.job(caller, id).await else { return self.stored(caller, id).await };
        let _ = tokio::time::timeout(wait, job.import.subscribe().wait_for(|import| import.done)).await;
        Ok(job.current())
    }

    /// Newest first.
    pub async fn list(
        &self,
        caller: &Caller,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<Import>, Error> {
        let stored = self.records.list(caller.scope(), None, cursor, limit + 1).await?;
        let current = |import: Import| self.jobs.all.get(import.id).map_or(import, |job| job.current());
        Ok(Page::of(stored.into_iter().map(current).collect(), limit, |import| import.id.to_string()))
    }

    pub async fn cancel(&self, caller: &Caller, id: Uuid) -> Result<(), Error> {
        self.get(caller, id, Duration::ZERO).await?;
        caller.require_role(Role::User)?;
        self.job(caller, id).await.inspect(|job| job.cancel.cancel());
        Ok(())
    }

    pub(crate) async fn expire(&self) -> Result<(), Error> {
        let ended_before = now() - KEPT_FOR;
        for import in self.jobs.all.all().iter().map(|job| job.current()) {
            if import.ended_at.is_some_and(|end| end < ended_before) {
                self.jobs.all.remove(import.id);
            }
        }
        self.records.expire(ended_before).await
    }
}
