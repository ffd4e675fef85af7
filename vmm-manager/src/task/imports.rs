//! Imports that callers ask for. They live in memory: one that the daemon's end cuts short leaves nothing.
//! A fleet's store also has each as it began or ended, for the other nodes.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_images::progress::ImportProgress;
use embercell_images::rejection::Cause;
use embercell_policy::{Caller, Order, Refusal, Supply};
use embercell_store::Idempotency;
use embercell_sys::error::unless_missing;
use embercell_sys::threads::lock;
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
use super::idempotency::{idempotency_of, same_request};
use super::{Error, Service};
use crate::library::{Assembled, Material};
use crate::turns::KeyedSemaphore;

/// For each tenant.
const MAX_UNFINISHED: u32 = 16;
const MAX_KEPT: usize = 100;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(1);

pub struct Imports {
    all: Mutex<BTreeMap<Uuid, Arc<Job>>>,
    /// These three are by tenant, so that one tenant's slow registry holds up no other.
    accepting: KeyedSemaphore,
    pub resolving: KeyedSemaphore,
    pub unpacking: KeyedSemaphore,
    /// By tenant and digest.
    pub pulling: KeyedSemaphore,
}

impl Default for Imports {
    fn default() -> Self {
        let [accepting, resolving, unpacking, pulling] = [1, 8, 2, 1].map(KeyedSemaphore::new);
        Self { all: Mutex::default(), accepting, resolving, unpacking, pulling }
    }
}

struct Job {
    import: watch::Sender<Import>,
    progress: Arc<ImportProgress>,
    cancel: CancellationToken,
    made_with: Option<Idempotency>,
}

impl Job {
    fn is_visible_to(&self, caller: &Caller) -> bool {
        let import = self.import.borrow();
        caller.scope().contains(&import.tenant, &import.owner)
    }

    fn current(&self) -> Import {
        Import { progress: self.progress.current(), ..self.import.borrow().clone() }
    }
}

impl Imports {
    fn of_tenant(&self, tenant: &str) -> Vec<Arc<Job>> {
        lock(&self.all).values().filter(|job| job.import.borrow().tenant == tenant).cloned().collect()
    }
}

impl Service {
    pub(super) async fn expire_imports(&self) -> Result<(), Error> {
        lock(&self.imports.all)
            .retain(|_, job| job.import.borrow().ended_at.is_none_or(|end| end + KEPT_FOR > now()));
        if self.fleet.is_some() { Ok(self.store.imports().expire(now() - KEPT_FOR).await?) } else { Ok(()) }
    }

    pub(super) async fn end_orphaned_imports(&self) -> Result<(), Error> {
        for import in self.store.imports().orphaned().await? {
            let error = Some(TaskError::new("interrupted", "its node stopped"));
            let ended =
                Import { state: ImportState::Failed, done: true, error, ended_at: Some(now()), ..import };
            self.store.imports().end(&ended).await?;
        }
        Ok(())
    }

    async fn import_made_before(
        &self,
        caller: &Caller,
        given: Option<&Idempotency>,
    ) -> Result<Option<Uuid>, Error> {
        let Some(given) = given else { return Ok(None) };
        if self.fleet.is_some() {
            return same_request(self.store.imports().made_with(caller.own(), &given.key).await?, given);
        }
        let earlier = self.imports.of_tenant(&caller.key.tenant).iter().find_map(|job| {
            let (import, made_with) = (job.import.borrow(), job.made_with.as_ref()?);
            (import.owner == caller.key.owner && made_with.key == given.key)
                .then(|| (import.id, made_with.request_sha256.clone()))
        });
        same_request(earlier, given)
    }

    pub async fn begin_import(
        self: &Arc<Self>,
        caller: &Caller,
        request: ImportRequest,
        key: Option<String>,
    ) -> Result<Uuid, Error> {
        let caller = caller.clone();
        self.detached(|service| service.accept_import(caller, request, key)).await
    }

    async fn accept_import(
        self: Arc<Self>,
        caller: Caller,
        request: ImportRequest,
        key: Option<String>,
    ) -> Result<Uuid, Error> {
        let tenant = caller.key.tenant.clone();
        let made_with = key.map(|key| idempotency_of(key, &request));
        let upload = request.upload.clone();
        let order = Order::admit(request, upload.is_some(), &caller, &self.config().registries)?;
        let _turn = self.imports.accepting.take(&tenant).await;
        let jobs = self.imports.of_tenant(&tenant);
        if let Some(id) = self.import_made_before(&caller, made_with.as_ref()).await? {
            return Ok(id);
        }
        let (done, unfinished): (Vec<_>, Vec<_>) = jobs.iter().partition(|job| job.import.borrow().done);
        let unfinished = match self.fleet {
            Some(_) => self.store.imports().count_unfinished(&tenant).await?,
            None => unfinished.len() as u64,
        };
        if unfinished >= MAX_UNFINISHED.into() {
            return Err(Error::OverQuota { name: "imports", quota: MAX_UNFINISHED });
        }
        if let Some(name) = order.name.as_ref().filter(|_| order.tenant.is_some()) {
            self.library().check_name(&caller, name, order.visibility).await?;
        }
        if self.draining.is_cancelled() {
            return Err(Error::ShuttingDown);
        }

        let cancel = self.stopping.child_token();
        let quota = self.quotas_of(&caller).stored_mib.filter(|_| order.tenant.is_some());
        let progress = self.library().import_progress(quota, cancel.child_token());
        let (material, build) = match (upload, &order.supply) {
            (Some(id), _) => (Material::File(self.open_upload(&caller, &id).await?), None),
            (None, Supply::Build(request)) => {
                progress.enter(Stage::Building);
                (Material::None, Some(self.begin_build(&caller, &order, *request.clone(), &progress).await?))
            }
            (None, _) => (Material::None, None),
        };
        let import = Import {
            id: Uuid::now_v7(),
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
        if self.fleet.is_some() {
            let stored = self.store.imports().insert(&import, made_with.as_ref()).await;
            if !matches!(stored, Ok(true)) {
                build.and_then(|build| lock(&self.live).get(&build.task).map(|live| live.cancel.cancel()));
                stored?;
                return self
                    .import_made_before(&caller, made_with.as_ref())
                    .await?
                    .ok_or(Error::NotFound("import"));
            }
        }
        let (id, job) =
            (import.id, Arc::new(Job { import: watch::Sender::new(import), progress, cancel, made_with }));
        let mut all = lock(&self.imports.all);
        done.iter().rev().skip(MAX_KEPT).for_each(|old| drop(all.remove(&old.import.borrow().id)));
        all.insert(id, Arc::clone(&job));
        let service = Arc::clone(&self);
        self.workers.spawn(async move {
            let outcome = service.carry_out(&caller, &order, material, build, &job).await;
            service.conclude_import(&job, outcome).await;
        });
        Ok(id)
    }

    /// The open file outlasts the upload's deletion.
    async fn open_upload(&self, caller: &Caller, id: &str) -> Result<File, Error> {
        let unknown = || Refusal::invalid("upload", "there is no such upload, or it expired");
        let upload = self
            .store
            .uploads()
            .get(caller.own(), id.parse().map_err(|_| unknown())?)
            .await?
            .ok_or_else(unknown)?;
        self.fetch_upload(upload.id).await?;
        Ok(unless_missing(File::open(self.folders.upload(upload.id)))?.ok_or_else(unknown)?)
    }

    async fn carry_out(
        self: &Arc<Self>,
        caller: &Caller,
        order: &Order,
        mut material: Material,
        build: Option<Build>,
        job: &Job,
    ) -> Result<Result<NamedImage, TaskError>, Error> {
        if let Some(build) = &build {
            match self.finish_build(caller, build).await? {
                Ok(built) => material = built,
                Err(error) => return Ok(Err(error)),
            }
        }
        let turn = job.cancel.run_until_cancelled(self.imports.unpacking.take(&caller.key.tenant)).await;
        let _turn = turn.ok_or(Error::ShuttingDown)?;
        let Assembled { named, image } =
            self.library().assemble(caller, order, material, &job.progress).await?;
        // Keys go with their tenant, so this also tells a new tenant of the same name from the old.
        if self.store.keys().get(caller.key.id).await?.is_none_or(|key| key.revoked_at.is_some()) {
            return Err(Cause::Interrupted.because("its key was revoked").into());
        }
        let _allowance = match &order.tenant {
            Some(tenant) => {
                self.charge_for(tenant, &image, self.library().bytes_freed_by(&named).await?).await?
            }
            None => None,
        };
        self.library().enroll(caller, &named, &image).await?;
        Ok(Ok(named))
    }

    async fn conclude_import(&self, job: &Job, outcome: Result<Result<NamedImage, TaskError>, Error>) {
        let outcome = outcome.unwrap_or_else(|error| Err(error.in_record()));
        // What it replaced, or what it made and could not name.
        self.collect_images().await;
        let mut import = Import { done: true, ended_at: Some(now()), ..job.current() };
        match outcome {
            Ok(named) => (import.state, import.image) = (ImportState::Succeeded, Some(named)),
            Err(_) if job.cancel.is_cancelled() && !self.stopping.is_cancelled() => {
                import.state = ImportState::Cancelled
            }
            Err(error) => (import.state, import.error) = (ImportState::Failed, Some(error)),
        }
        if self.fleet.is_some()
            && let Err(error) = self.store.imports().end(&import).await
        {
            tracing::warn!(%error, "cannot store an import's end");
        }
        tracing::info!(import_id = %import.id, state = %import.state, "import ended");
        job.import.send_replace(import);
    }

    /// For one that is not in this node's memory. Only its own node can answer for it until it is done.
    async fn import_elsewhere(&self, caller: &Caller, id: Uuid) -> Result<Import, Error> {
        let found = if self.fleet.is_some() {
            self.store.imports().list(caller.scope(), Some(id), None, 1).await?.pop()
        } else {
            None
        };
        let import = found.ok_or(Error::NotFound("import"))?;
        if import.done { Ok(import) } else { self.require_here(id).await.map(|()| import) }
    }

    fn job(&self, caller: &Caller, id: Uuid) -> Result<Arc<Job>, Error> {
        lock(&self.imports.all)
            .get(&id)
            .filter(|job| job.is_visible_to(caller))
            .cloned()
            .ok_or(Error::NotFound("import"))
    }

    /// Waits up to `wait` for it to be done.
    pub async fn import(&self, caller: &Caller, id: Uuid, wait: Duration) -> Result<Import, Error> {
        let Ok(job) = self.job(caller, id) else { return self.import_elsewhere(caller, id).await };
        let _ = tokio::time::timeout(wait, job.import.subscribe().wait_for(|import| import.done)).await;
        Ok(job.current())
    }

    /// Newest first.
    pub async fn list_imports(
        &self,
        caller: &Caller,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<Import>, Error> {
        if self.fleet.is_some() {
            let stored =
                self.store.imports().list(caller.scope(), None, cursor, limit + 1).await?.into_iter();
            let current = |import: Import| self.job(caller, import.id).map_or(import, |job| job.current());
            return Ok(Page::of(stored.map(current).collect(), limit, |import| import.id.to_string()));
        }
        let all = lock(&self.imports.all);
        let visible =
            all.range(..cursor.unwrap_or(Uuid::max())).rev().filter(|(_, job)| job.is_visible_to(caller));
        let imports = visible.take(limit as usize + 1).map(|(_, job)| job.current()).collect();
        Ok(Page::of(imports, limit, |import| import.id.to_string()))
    }

    pub async fn cancel_import(&self, caller: &Caller, id: Uuid) -> Result<(), Error> {
        self.import(caller, id, Duration::ZERO).await?;
        caller.require_role(Role::User)?;
        self.job(caller, id).iter().for_each(|job| job.cancel.cancel());
        Ok(())
    }
}
