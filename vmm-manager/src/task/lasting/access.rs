//! What a caller can do with long-lived sandboxes as wholes. Another's does not exist, unless it is shared.

use std::sync::Arc;
use std::time::Duration;

use embercell_policy::{Caller, Plan, Refusal, sandbox};
use embercell_store::SandboxFilter;
use embercell_store::audit::Event;
use embercell_sys::files::remove_folder;
use embercell_sys::threads::{blocking, lock};
use embercell_types::record::Page;
use embercell_types::request::EgressRequest;
use embercell_types::sandbox::{
    ExtendRequest, PauseRequest, ResumeRequest, SandboxRecord, SandboxState, SandboxUsage,
};
use embercell_types::tenancy::Role;
use embercell_types::time::{now, seconds_from_now};
use embercell_types::visibility::Visibility;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::handle::{Order, Phase, SandboxHandle};
use crate::task::{Error, Service};

/// How long a call waits for a sandbox that is queued, or is being saved. It adds to the start timeout.
const SETTLING: Duration = Duration::from_secs(120);

pub struct SandboxView {
    handle: Arc<SandboxHandle>,
    stopping: CancellationToken,
}

impl SandboxView {
    pub fn current(&self) -> SandboxRecord {
        let (mut record, tally) = (self.handle.record.borrow().clone(), lock(&self.handle.tally).clone());
        tally.into_iter().for_each(|tally| record.egress.ledger.add(tally.ledger()));
        record
    }

    /// Until it runs, is paused or has ended. Also returns if the service stops. The caller sets the deadline.
    pub async fn until_settled(&self) {
        let mut presence = self.handle.presence.subscribe();
        let settled = async { presence.wait_for(|now| !matches!(now.phase, Phase::InFlux)).await.map(drop) };
        self.stopping.run_until_cancelled(settled).await;
    }
}

impl Service {
    pub(super) async fn handle_to_see(&self, caller: &Caller, id: Uuid) -> Result<Arc<SandboxHandle>, Error> {
        let is_visible = |handle: &Arc<SandboxHandle>| caller.scope().shows(&*handle.record.borrow());
        let live = || lock(&self.lasting.handles).get(&id).cloned().filter(is_visible);
        if let Some(handle) = live() {
            return Ok(handle);
        }
        // Others can find it in the store a moment before its creator has handed it over.
        drop(self.handover.lock().await);
        if let Some(handle) = live() {
            return Ok(handle);
        }
        let (record, spec) =
            self.store.sandboxes().get(caller.scope(), id).await?.ok_or(Error::NotFound("sandbox"))?;
        if record.done {
            return Ok(self.open_handle(record, spec).0);
        }
        self.require_here(id).await.and_then(|()| live().ok_or(Error::ShuttingDown))
    }

    pub(super) async fn handle_to_change(
        &self,
        caller: &Caller,
        id: Uuid,
    ) -> Result<Arc<SandboxHandle>, Error> {
        let handle = self.handle_to_see(caller, id).await?;
        caller.require_control(&*handle.record.borrow())?;
        Ok(handle)
    }

    /// For what makes code run in it, or run for longer. Also returns [`Self::as_its_starter`].
    pub(super) async fn handle_to_use(
        &self,
        caller: &Caller,
        id: Uuid,
    ) -> Result<(Arc<SandboxHandle>, Caller), Error> {
        let handle = self.handle_to_change(caller, id).await?;
        self.as_its_starter(caller, &handle).await.map(|as_tenant| (handle, as_tenant))
    }

    /// The caller must be one who could start it now. Returns them as one of its tenant, which an operator is not.
    pub(super) async fn as_its_starter(
        &self,
        caller: &Caller,
        handle: &SandboxHandle,
    ) -> Result<Caller, Error> {
        let mut as_tenant = caller.clone();
        let (tenant, image) = {
            let record = handle.record.borrow();
            (record.tenant.clone(), record.image.clone())
        };
        caller.require_role(Role::User)?;
        if tenant != caller.key.tenant {
            (as_tenant.settings, as_tenant.key.tenant) = (self.settings_of(&tenant).await?, tenant);
        }
        let spec = handle.spec();
        sandbox::check_tier(&spec.plan, caller, &self.config())?;
        self.check_root(&spec.plan, &image, &as_tenant)?;
        Ok(as_tenant)
    }

    async fn handle_to_renew(&self, caller: &Caller, id: Uuid) -> Result<Arc<SandboxHandle>, Error> {
        let (handle, as_tenant) = self.handle_to_use(caller, id).await?;
        sandbox::check_renewal(&handle.spec().plan, &as_tenant, &self.config())?;
        Ok(handle)
    }

    pub(super) fn check_root(&self, plan: &Plan, image: &str, as_tenant: &Caller) -> Result<(), Refusal> {
        let is_fine = !plan.profile.allow_root()
            || as_tenant.settings.allow_root
            || self.has_root_of_its_own(plan, image);
        if is_fine { Ok(()) } else { Err(Refusal::RootNotAllowed) }
    }

    fn view_of(&self, handle: Arc<SandboxHandle>) -> SandboxView {
        SandboxView { handle, stopping: self.stopping.clone() }
    }

    /// It is never [`Phase::InFlux`].
    pub(super) async fn until_settled(&self, handle: &SandboxHandle) -> Result<Phase, Error> {
        let mut presence = handle.presence.subscribe();
        let settled = async {
            let settled = presence.wait_for(|now| !matches!(now.phase, Phase::InFlux)).await;
            settled.map_or(Phase::Ended, |now| now.phase.clone())
        };
        tokio::select! {
            biased;
            () = self.stopping.cancelled() => Err(Error::ShuttingDown),
            phase = settled => Ok(phase),
            () = tokio::time::sleep(SETTLING + self.config().start_timeout()) => Err(Error::NotRunning(SandboxState::Queued)),
        }
    }

    pub async fn sandbox(&self, caller: &Caller, id: Uuid) -> Result<SandboxView, Error> {
        match self.handle_to_see(caller, id).await {
            // As it is stored. It will not change here, so nobody waits for it to.
            Err(Error::Elsewhere(_) | Error::NodeUnavailable) => {
                let (record, spec) = self
                    .store
                    .sandboxes()
                    .get(caller.scope(), id)
                    .await?
                    .ok_or(Error::NotFound("sandbox"))?;
                let (handle, _) = self.open_handle(record, spec);
                handle.enter(Phase::Paused);
                Ok(self.view_of(handle))
            }
            handle => Ok(self.view_of(handle?)),
        }
    }

    pub async fn sandboxes(
        &self,
        caller: &Caller,
        filter: &SandboxFilter,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<SandboxRecord>, Error> {
        let ids = self.store.sandboxes().ids(caller.scope(), filter, cursor, limit + 1).await?;
        let (Page { items: ids, next_cursor }, mut items) =
            (Page::of(ids, limit, Uuid::to_string), Vec::new());
        for id in ids {
            match self.sandbox(caller, id).await {
                Ok(view) => items.push(view.current()),
                Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Page { items, next_cursor })
    }

    /// Its record and its commands' output stay.
    pub async fn stop_sandbox(&self, caller: &Caller, id: Uuid) -> Result<SandboxRecord, Error> {
        let handle = self.handle_to_change(caller, id).await?;
        handle.stopped_by.get_or_init(|| caller.into());
        handle.stop.cancel();
        let mut presence = handle.presence.subscribe();
        let ended = async { presence.wait_for(|now| matches!(now.phase, Phase::Ended)).await.map(drop) };
        let _ = self.stopping.run_until_cancelled(ended).await.ok_or(Error::ShuttingDown)?;
        Ok(self.view_of(handle).current())
    }

    pub async fn delete_sandbox(self: &Arc<Self>, caller: &Caller, id: Uuid) -> Result<(), Error> {
        let caller = caller.clone();
        self.detached(|service| async move {
            service.stop_sandbox(&caller, id).await?;
            service.forget_sandboxes(&[id]).await
        })
        .await
    }

    /// They must have ended. The files go first, as a task's do.
    pub(in crate::task) async fn forget_sandboxes(&self, ids: &[Uuid]) -> Result<(), Error> {
        let dirs: Vec<_> = ids.iter().map(|id| self.lasting.dirs.of(*id)).collect();
        blocking(move || dirs.iter().try_for_each(|dir| remove_folder(&dir.0))).await?;
        Ok(self.store.sandboxes().delete(ids).await?)
    }

    pub async fn extend_sandbox(
        self: &Arc<Self>,
        caller: &Caller,
        id: Uuid,
        request: ExtendRequest,
    ) -> Result<SandboxRecord, Error> {
        let handle = self.handle_to_renew(caller, id).await?;
        if request.paused_ttl_seconds.is_some() {
            sandbox::require_saving(
                handle.spec().plan.profile.shape(),
                "pausing",
                Some("paused_ttl_seconds"),
            )?;
        }
        self.detached(move |service| async move {
            let extend = |record: &mut SandboxRecord, _: &mut _| {
                if record.done || (!record.is_held() && record.expires_at.is_some_and(|time| time <= now())) {
                    return Err(Error::NotRunning(if record.done {
                        record.state
                    } else {
                        SandboxState::Expired
                    }));
                }
                let lifetime = &mut record.lifetime;
                lifetime.ttl_seconds =
                    sandbox::ttl(request.ttl_seconds, lifetime.ttl_seconds, &service.config())?;
                if let Some(seconds) = request.paused_ttl_seconds {
                    lifetime.paused_ttl_seconds = (seconds > 0).then_some(seconds);
                }
                if record.state == SandboxState::Paused {
                    record.expires_at = lifetime.paused_ttl_seconds.map(seconds_from_now);
                } else if request.ttl_seconds.is_some() || request.paused_ttl_seconds.is_none() {
                    record.renew();
                }
                Ok(None)
            };
            service.update(&handle, None, extend).await?;
            Ok(service.view_of(handle).current())
        })
        .await
    }

    pub async fn set_sandbox_visibility(
        self: &Arc<Self>,
        caller: &Caller,
        id: Uuid,
        visibility: Visibility,
    ) -> Result<SandboxRecord, Error> {
        let (handle, caller) = (self.handle_to_change(caller, id).await?, caller.clone());
        self.detached(move |service| async move {
            let turn = handle.turn.lock().await;
            let record = SandboxRecord { visibility, ..handle.record.borrow().clone() };
            let event = Event::visibility_changed(&caller, "sandbox", id, &record);
            service.store.sandboxes().set_visibility(&record, event).await?;
            handle.record.send_modify(|record| record.visibility = visibility);
            if visibility == Visibility::Owner {
                std::mem::replace(&mut *lock(&handle.unshared), service.stopping.child_token()).cancel();
            }
            drop(turn);
            Ok(service.view_of(handle).current())
        })
        .await
    }

    /// Replaces what it may reach. Open connections that are no longer allowed are cut.
    pub async fn set_sandbox_egress(
        self: &Arc<Self>,
        caller: &Caller,
        id: Uuid,
        request: EgressRequest,
    ) -> Result<SandboxRecord, Error> {
        let (handle, as_tenant) = self.handle_to_use(caller, id).await?;
        let asked = sandbox::asked(request, &as_tenant, &self.config())?;
        self.detached(|service| async move {
            let replace = |record: &mut SandboxRecord, _: &mut _| {
                record.egress.requested = asked;
                if record.done {
                    Err(Error::NotRunning(record.state))
                } else {
                    Ok(Some(Event::egress_changed(&as_tenant, record)))
                }
            };
            service.update(&handle, None, replace).await?;
            if handle.state() == SandboxState::Running {
                handle.order(Order::Refresh).await?;
            }
            Ok(service.view_of(handle).current())
        })
        .await
    }

    pub async fn pause_sandbox(
        &self,
        caller: &Caller,
        id: Uuid,
        request: PauseRequest,
    ) -> Result<SandboxRecord, Error> {
        let handle = self.handle_to_change(caller, id).await?;
        sandbox::require_saving(handle.spec().plan.profile.shape(), "pausing", None)?;
        self.until_settled(&handle).await?;
        let (with_memory, actor) = (request.memory != Some(false), caller.into());
        handle.order(|answer| Order::Pause { with_memory, actor, answer }).await?;
        Ok(self.view_of(handle).current())
    }

    /// On return it is queued or further along. One that is not paused is left as it is.
    pub async fn resume_sandbox(
        &self,
        caller: &Caller,
        id: Uuid,
        request: ResumeRequest,
    ) -> Result<SandboxView, Error> {
        let handle = self.handle_to_renew(caller, id).await?;
        if handle.state() != SandboxState::Queued {
            handle.order(|answer| Order::Resume { request, actor: caller.into(), answer }).await?;
        }
        Ok(self.view_of(handle))
    }

    /// It neither wakes the sandbox nor keeps it awake.
    pub async fn sandbox_usage(&self, caller: &Caller, id: Uuid) -> Result<SandboxUsage, Error> {
        let handle = self.handle_to_see(caller, id).await?;
        self.until_settled(&handle).await?;
        handle.order(Order::Measure).await
    }
}
