//! Counts what a tenant uses against its quotas.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use embercell_policy::Caller;
use embercell_store::{Changed, Store};
use embercell_sys::threads::lock;
use embercell_types::tenancy::{Quotas, Role};

use super::allowance::{Allowance, Intake};
use crate::cluster::{Cluster, HeldInputs};
use crate::error::Error;
use crate::scheduler::Scheduler;
use crate::tenants::{TenantWatch, Tenants};

/// A tenant may spend one second's requests at once.
const BURST: Duration = Duration::from_secs(1);

/// What a tenant's unfinished work keeps on this host's disk, and no row counts yet.
#[derive(Default)]
pub struct Unrecorded {
    /// Output, and standard input that came after the request.
    pub stream_bytes: u64,
    pub inputs: HeldInputs,
}

pub trait UnfinishedWork: Send + Sync {
    fn add_unrecorded(&self, tenant: &str, sum: &mut Unrecorded);
}

pub struct QuotaEnforcer {
    store: Store,
    tenants: Arc<Tenants>,
    scheduler: Arc<Scheduler>,
    cluster: Arc<dyn Cluster>,
    intake: Intake,
    unfinished: Mutex<Vec<Weak<dyn UnfinishedWork>>>,
}

impl QuotaEnforcer {
    pub(crate) fn new(
        store: Store,
        tenants: Arc<Tenants>,
        scheduler: Arc<Scheduler>,
        cluster: Arc<dyn Cluster>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            tenants,
            scheduler,
            cluster,
            intake: Intake::default(),
            unfinished: Mutex::default(),
        })
    }

    /// From now on, what `work` holds counts as stored.
    pub(crate) fn count_as_stored(&self, work: &Arc<impl UnfinishedWork + 'static>) {
        lock(&self.unfinished).push(Arc::downgrade(work) as _);
    }

    /// Counts one request against the caller's tenant. An operator's are free, and another node has counted those
    /// that it forwarded.
    pub async fn count_request(&self, caller: &Caller) -> Result<(), Error> {
        let is_free = caller.key.role == Role::Operator || caller.was_forwarded;
        let Some(quota) = self.of(caller).requests_per_second.filter(|_| !is_free) else { return Ok(()) };
        let is_within = self.cluster.spend_rate(&caller.key.tenant, BURST / quota.max(1), BURST).await?;
        if is_within { Ok(()) } else { Err(Error::RateLimited(quota)) }
    }

    pub(crate) fn of(&self, caller: &Caller) -> Quotas {
        self.tenants.quotas_in(&caller.settings)
    }

    /// Gives the scheduler the tenant's quotas, without which it starts none of the tenant's work.
    pub(crate) async fn apply(&self, tenant: &str, mut watch: TenantWatch) -> Result<TenantWatch, Error> {
        loop {
            self.scheduler.set_quotas(tenant, &self.tenants.quotas_in(&watch.settings));
            // Otherwise these may have replaced newer ones. A change that is announced later is applied later too.
            if watch.is_current() {
                return Ok(watch);
            }
            watch = self.tenants.watch(tenant).await?;
        }
    }

    /// As [`Self::apply`], with settings that it reads itself. It passes over a tenant that is gone.
    pub(crate) async fn load(&self, tenant: &str) -> Result<(), Error> {
        match async { self.apply(tenant, self.tenants.watch(tenant).await?).await }.await {
            Ok(_) | Err(Error::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Brings changes to keys, tenants and secrets to bear on the work under way. It is cheap if there are none.
    pub async fn notice_changes(&self) -> Result<(), Error> {
        let reload = |changed| async move {
            for tenant in self.scheduler.tenants() {
                if !matches!(&changed, Changed::Tenants(names) if !names.contains(&tenant)) {
                    self.load(&tenant).await?;
                }
            }
            Ok(())
        };
        self.tenants.poll(reload).await
    }

    /// Keep it until the bytes that it has taken are on record.
    pub(crate) async fn allowance(&self, tenant: &str, quotas: Quotas) -> Result<Allowance, Error> {
        let mut allowance = self.intake.begin(tenant);
        if let Some(quota) = quotas.stored_mib {
            allowance.limit(quota, self.stored_bytes(tenant).await?);
        }
        Ok(allowance)
    }

    /// As [`Self::allowance`], with quotas that it reads itself.
    pub(crate) async fn allowance_of(&self, tenant: &str) -> Result<Allowance, Error> {
        self.allowance(tenant, self.tenants.quotas(tenant).await?).await
    }

    /// What is on record, and what unfinished work holds. An upload counts once, however many tasks hold it.
    pub(crate) async fn stored_bytes(&self, tenant: &str) -> Result<u64, Error> {
        let sources = Vec::from_iter(lock(&self.unfinished).iter().filter_map(Weak::upgrade));
        let mut here = Unrecorded::default();
        sources.iter().for_each(|work| work.add_unrecorded(tenant, &mut here));
        let input_bytes = self.cluster.input_bytes(tenant, here.inputs).await?;
        let on_record = self.store.tenants().get(tenant).await?.map_or(0, |tenant| tenant.stored_bytes);
        Ok(on_record + here.stream_bytes + input_bytes)
    }
}
