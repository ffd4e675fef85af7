//! Forks and snapshots: sandboxes that begin where another one is, or was.

use std::io;
use std::sync::Arc;

use embercell_policy::sandbox::{self, SandboxSpec};
use embercell_policy::{Caller, Refusal, queued_record};
use embercell_runtime::machines::Incompatible;
use embercell_store::audit::Event;
use embercell_sys::files::remove_folder;
use embercell_sys::threads::blocking;
use embercell_types::sandbox::{ForkRequest, SandboxRequest, SavedState, SnapshotRecord, SnapshotRequest};
use embercell_types::time::now;
use embercell_types::visibility::{Owned, Visibility};
use uuid::Uuid;

use super::SandboxView;
use super::creation::NewSandbox;
use super::dirs::SandboxDir;
use super::handle::{Order, Phase, SandboxHandle};
use crate::task::admission::check_fits;
use crate::task::{Error, Service};

pub(super) async fn erase(dir: SandboxDir) -> Result<(), Error> {
    Ok(blocking(move || remove_folder(&dir.0)).await?)
}

/// Leaves none of them if it fails: their links would keep a saved state on the disk.
async fn provision(
    dirs: Vec<SandboxDir>,
    fill: impl Fn(&SandboxDir) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let erase_all = |dirs: &[SandboxDir]| dirs.iter().for_each(|dir| _ = remove_folder(&dir.0));
    blocking(move || dirs.iter().try_for_each(fill).inspect_err(|_| erase_all(&dirs))).await
}

fn check_loadable(dir: &SandboxDir, from_disk: bool) -> Result<(), Error> {
    let saved = dir.saved()?.filter(|saved| saved.has_memory() && !from_disk);
    saved
        .map_or(Ok(()), |saved| saved.check_cpu())
        .map_err(|Incompatible(why)| Error::SnapshotIncompatible(why))
}

impl Service {
    async fn checkpoint_of(
        &self,
        handle: &SandboxHandle,
        clone: &SandboxDir,
        with_memory: bool,
    ) -> Result<SavedState, Error> {
        if let Phase::Ended = self.until_settled(handle).await? {
            return Err(Error::NotRunning(handle.state()));
        }
        handle.order(|answer| Order::Checkpoint { clone: clone.clone(), with_memory, answer }).await
    }

    /// The children are private, and are queued or further along. They are the parent's owner's, or a colleague's own.
    pub async fn fork(
        self: &Arc<Self>,
        caller: &Caller,
        id: Uuid,
        request: ForkRequest,
    ) -> Result<Vec<SandboxView>, Error> {
        let handle = self.handle_to_see(caller, id).await?;
        let as_tenant = self.as_its_starter(caller, &handle).await?;
        let (parent, spec) = (handle.record.borrow().clone(), handle.spec());
        let owner = if caller.controls(&parent) { &parent.owner } else { &caller.key.owner }.clone();
        let (count, mut lifetime) = (sandbox::fork_count(request.count)?, parent.lifetime);
        lifetime.ttl_seconds = sandbox::ttl(request.ttl_seconds, lifetime.ttl_seconds, &self.config())?;
        let labels = request.labels.map(sandbox::labels).transpose()?.unwrap_or(parent.labels);
        sandbox::require_saving(spec.plan.profile.shape(), "a fork", None)?;
        sandbox::check_clone(&spec.plan, &as_tenant, &self.config())?;
        self.disk.check()?;

        let ids = self.detached(move |service| async move {
            let checkpoint = service.lasting.dirs.of(Uuid::now_v7());
            let forking = async {
                let saved = service.checkpoint_of(&handle, &checkpoint, true).await?;
                check_loadable(&checkpoint, false)?;
                let (parent, mut new_sandboxes) = (handle.record.borrow().clone(), Vec::new());
                let mut spec = SandboxSpec { from_disk: false, plan: handle.spec().plan.clone() };
                (spec.plan.job.labels, spec.plan.access.asked) = (labels, parent.egress.requested);
                spec.plan.access.only_shared_secrets |= owner != parent.owner;
                for _ in 0..count {
                    let mut record = queued_record(&as_tenant, &spec.plan, parent.image.clone(), lifetime);
                    (record.owner, record.forked_from, record.saved) =
                        (owner.clone(), Some(id), Some(saved.clone()));
                    let is_fresh = parent.saved.is_none();
                    new_sandboxes.push(NewSandbox { record, spec: spec.clone(), image: None, is_fresh });
                }
                let ids: Vec<_> = new_sandboxes.iter().map(|one| one.record.id).collect();
                let (source, dirs) =
                    (checkpoint.clone(), Vec::from_iter(ids.iter().map(|id| service.lasting.dirs.of(*id))));
                provision(dirs, move |dir| source.link_to(dir)).await?;
                service.enroll(&as_tenant, new_sandboxes, None).await.map(|_| ids)
            };
            let outcome = forking.await;
            erase(checkpoint).await.and(outcome)
        });
        let mut children = Vec::new();
        for id in ids.await? {
            children.push(self.sandbox(caller, id).await?);
        }
        Ok(children)
    }

    pub async fn create_snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        id: Uuid,
        request: SnapshotRequest,
    ) -> Result<SnapshotRecord, Error> {
        let (handle, as_tenant) = self.handle_to_use(caller, id).await?;
        let name = request.name.map(sandbox::snapshot_name).transpose()?;
        sandbox::require_saving(handle.spec().plan.profile.shape(), "a snapshot", None)?;
        let taken = |name: &Option<String>| Error::NameTaken {
            name: name.clone().unwrap_or_default(),
            holder: "another snapshot",
        };
        let (owner, visibility) =
            (handle.record.borrow().owner.clone(), request.visibility.unwrap_or_default());
        let mut old = match &name {
            Some(name) => self.store.snapshots().named(&as_tenant.key.tenant, name).await?,
            None => Vec::new(),
        };
        old.retain(|old| old.owner == owner || (old.is_shared() && visibility == Visibility::Tenant));
        if old.iter().any(|old| request.replace != Some(true) || !caller.controls(old)) {
            return Err(taken(&name));
        }
        self.detached(move |service| async move {
            let snapshot_id = Uuid::now_v7();
            let dir = service.lasting.dirs.of(snapshot_id);
            let creating = async {
                let saved = service.checkpoint_of(&handle, &dir, request.memory != Some(false)).await?;
                let mut allowance =
                    service.allowance(&as_tenant.key.tenant, service.quotas_of(&as_tenant)).await?;
                allowance.take_for_saving(
                    saved.size_bytes.saturating_sub(old.iter().map(|old| old.saved.size_bytes).sum()),
                )?;
                let (source, synced) = (handle.record.borrow().clone(), dir.clone());
                blocking(move || synced.sync()).await?;
                let spec = SandboxSpec {
                    from_disk: request.memory == Some(false),
                    plan: handle.spec().plan.clone(),
                };
                let snapshot = SnapshotRecord {
                    id: snapshot_id,
                    name,
                    tenant: source.tenant,
                    owner,
                    visibility,
                    sandbox: id,
                    image: source.image,
                    resources: source.resources,
                    isolation: spec.plan.profile.isolation(),
                    secrets: source.secrets,
                    saved,
                    created_at: now(),
                };
                let replaces =
                    old.iter().map(|old| (old, Event::snapshot_deleted(&as_tenant, old))).collect();
                let created = Event::snapshot_created(&as_tenant, &snapshot);
                match service.store.snapshots().insert(&snapshot, &spec, created, replaces).await? {
                    true => Ok(snapshot),
                    false => Err(taken(&snapshot.name)),
                }
            };
            let outcome = creating.await;
            let obsolete =
                if outcome.is_ok() { old.iter().map(|old| old.id).collect() } else { vec![snapshot_id] };
            for id in obsolete {
                erase(service.lasting.dirs.of(id)).await?;
            }
            outcome
        })
        .await
    }

    pub(super) async fn clone_of_snapshot(
        &self,
        caller: &Caller,
        name: &str,
        request: &SandboxRequest,
    ) -> Result<NewSandbox, Error> {
        let unknown = || Refusal::invalid("snapshot", "you have no such snapshot, and none is shared");
        let id = self.snapshot_to_start(caller, name).await?.ok_or_else(unknown)?.id;
        let (snapshot, saved) = self.store.snapshots().get(id).await?.ok_or_else(unknown)?;
        self.require_here(snapshot.id).await?;
        let mut plan = sandbox::plan_over_snapshot(request, saved.plan, caller, &self.config())?;
        plan.access.only_shared_secrets |= snapshot.owner != caller.key.owner;
        self.check_root(&plan, &snapshot.image, caller)?;
        check_fits(&plan, self.queue.capacity_when_idle())?;
        let lifetime = sandbox::lifetime(request, plan.profile.shape(), &self.config())?;
        let mut record = queued_record(caller, &plan, snapshot.image, lifetime);
        (record.snapshot, record.saved) = (Some(snapshot.id), Some(snapshot.saved));
        let from_disk = saved.from_disk || request.from_disk == Some(true);
        let [source, dir] = [snapshot.id, record.id].map(|id| self.lasting.dirs.of(id));
        check_loadable(&source, from_disk)?;
        let env = request.env.clone();
        provision(vec![dir], move |dir| {
            source.link_to(dir)?;
            let Some(env) = env.clone() else { return Ok(()) };
            let mut private = dir.private()?;
            private.env.extend(env);
            dir.set_private(&private)
        })
        .await?;
        Ok(NewSandbox { record, spec: SandboxSpec { plan, from_disk }, image: None, is_fresh: false })
    }
}
