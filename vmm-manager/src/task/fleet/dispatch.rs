//! Brings work to this node: at its arrival, or out of the fleet's queue.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use embercell_policy::fairness::{Choice, choose};
use embercell_policy::resources::Resources;
use embercell_policy::{Plan, Purpose};
use embercell_runtime::guest::Fault;
use embercell_store::{Arrival, Placement, QuotaReservation, Unfinished};
use embercell_sys::threads::lock;
use embercell_types::record::{Size, State};
use embercell_types::tenancy::Quotas;
use uuid::Uuid;

use super::{Fleet, LOOK_EVERY};
use crate::task::lifecycle::Beginning;
use crate::task::live::Live;
use crate::task::queue::{NeverFits, Reservation};
use crate::task::{Error, Service};

/// Another node has just taken what this one wanted, and may have more to take.
const AFTER_A_MISS: Duration = Duration::from_millis(5);

impl Service {
    /// Absent on a single host.
    pub(in crate::task) fn arrival_of(
        &self,
        plan: &Plan,
        quotas: Quotas,
        is_pinned: bool,
    ) -> Option<Arrival> {
        let (shape, report) = (plan.profile.shape(), self.fleet.as_ref()?.membership.report());
        Some(Arrival {
            allowed: Resources::allowed_by(&quotas),
            most_waiting: quotas.queued_tasks,
            most_waiting_in_fleet: self.config().capacity.queued_tasks,
            has_capacity: report.runtime_for(shape.tier(), Some(shape.runtime())).is_some()
                && self.has_capacity_for(shape.size()),
            is_warm: self.pools.is_warm(shape),
            is_pinned,
        })
    }

    pub(in crate::task) fn has_capacity_for(&self, size: Size) -> bool {
        self.queue.availability().now.holds(Resources::for_one(size))
    }

    /// For a sandbox that is resumed in a fleet.
    pub(in crate::task) async fn check_waiting(
        &self,
        tenant: &str,
        quotas: Quotas,
        size: Size,
    ) -> Result<(), Error> {
        let Some(quota) = quotas.queued_tasks.filter(|_| self.fleet.is_some()) else { return Ok(()) };
        match self.store.placements().usage_of(Some(tenant)).await? {
            [0, ..] if self.has_capacity_for(size) => Ok(()),
            [waiting, ..] if waiting >= quota.into() => Error::check_placement(Placement::OverQuota(quota)),
            _ => Ok(()),
        }
    }

    /// For what is this node's already. Returns once its tenant's quotas allow it across the fleet.
    pub(in crate::task) async fn until_reserved(
        &self,
        id: Uuid,
        tenant: &str,
        size: Size,
    ) -> Result<(), Fault> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        loop {
            let (changed, host) = (fleet.work.notified(), |error: Error| Fault::Host(error.to_string()));
            let allowed = Resources::allowed_by(&self.quotas_of_tenant(tenant).await.map_err(host)?);
            match self
                .store
                .placements()
                .reserve_quota(id, allowed)
                .await
                .map_err(|error| host(error.into()))?
            {
                QuotaReservation::Reserved => return Ok(()),
                QuotaReservation::Gone => return Err(Fault::Host("another node has taken it over".into())),
                QuotaReservation::MustWait if allowed.holds(Resources::for_one(size)) => {}
                QuotaReservation::MustWait => return Err(Fault::Start(NeverFits::Quota.to_string())),
            }
            let _ = tokio::time::timeout(LOOK_EVERY, changed).await;
        }
    }

    pub(super) async fn keep_claiming(self: &Arc<Self>, fleet: &Fleet) {
        loop {
            let mut work = pin!(fleet.work.notified());
            let pause = self.claim_next(fleet).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot take a task from the queue");
                LOOK_EVERY
            });
            if !pause.is_zero() {
                tokio::select! {
                    () = &mut work => {}
                    () = self.queue.until_room_is_freed() => {}
                    () = tokio::time::sleep(pause) => {}
                }
            }
        }
    }

    /// Returns how long to wait before the next try, unless something happens.
    async fn claim_next(self: &Arc<Self>, fleet: &Fleet) -> Result<Duration, Error> {
        let config = self.config();
        let has_capacity = config.sizes.values().any(|size| self.has_capacity_for(*size));
        if !has_capacity
            || self.draining.is_cancelled()
            || fleet.membership.is_drained()
            || self.is_bucket_down()
        {
            return Ok(LOOK_EVERY);
        }
        let heads = self.store.queue().heads().await?;
        if heads.is_empty() {
            return Ok(LOOK_EVERY);
        }
        let _handover = self.handover.lock().await;
        let (report, room) = (fleet.membership.report(), self.queue.availability());
        match choose(&heads, config.quotas, &report, room, |shape| self.pools.is_warm(shape)) {
            Choice::Wait(time) => Ok(time.unwrap_or(LOOK_EVERY)),
            Choice::End(task) => {
                self.store.queue().pin_here(task).await?;
                fleet.chores.notify_one();
                Ok(AFTER_A_MISS)
            }
            Choice::Take(claim) => {
                let head = heads.iter().find(|head| head.line == claim.line);
                let Some(claimed) = self.store.queue().claim(claim).await?.pop() else {
                    return Ok(AFTER_A_MISS);
                };
                head.inspect(|head| self.queue.set_quotas(&head.tenant, &head.quotas.or(config.quotas)));
                self.take_up(claimed).map(|()| Duration::ZERO)
            }
        }
    }

    /// For a task that the store says is this node's. The caller holds `handover`.
    pub(super) fn take_up(self: &Arc<Self>, mut row: Unfinished) -> Result<(), Error> {
        // Then it is either running here, or on its way out, after which it is found again.
        if lock(&self.live).contains_key(&row.task.id) {
            return Ok(());
        }
        self.fit_to_this_node(&mut row);
        let Unfinished { task, plan, cancel_requested, is_reserved, is_orphaned } = row;
        let (reservation, beginning): (Reservation, _) = match is_orphaned || task.state == State::Running {
            true => (self.queue.enter_blocked(&task.tenant, task.resources), Beginning::Forsaken),
            false if is_reserved => (self.queue.enter(&task.tenant, task.resources), Beginning::Queued(None)),
            false => (self.queue.enter_blocked(&task.tenant, task.resources), Beginning::Queued(None)),
        };
        let live = Live { is_reserved, ..self.load(task, plan, None)? };
        // A build's import is with the daemon that admitted it.
        if cancel_requested || (live.plan.purpose != Purpose::Command && !is_orphaned) {
            live.cancel.cancel();
        }
        self.take_charge(live, reservation, beginning);
        Ok(())
    }

    /// The node that admitted it may have a weaker runtime for its tier than this one has.
    pub(in crate::task) fn fit_to_this_node(
        &self,
        Unfinished { task, plan, is_orphaned, .. }: &mut Unfinished,
    ) {
        let Some(fleet) = self.fleet.as_ref().filter(|_| !*is_orphaned) else { return };
        let own = self.config().tiers.runtime(task.isolation.tier).filter(|_| task.state == State::Queued);
        plan.profile.strengthen(own.unwrap_or(task.isolation.runtime));
        (task.isolation.runtime, task.node) = (plan.profile.shape().runtime(), Some(fleet.id));
    }
}
