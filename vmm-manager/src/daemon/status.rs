//! What the daemon is doing now.

use embercell_policy::Caller;
use embercell_runtime::pool::PoolStatus;
use embercell_sys::threads::lock;
use embercell_types::record::{Amounts, Runtime, Versions};
use embercell_types::request::Tier;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::health::Health;
use crate::error::Error;
use crate::scheduler::TaskCounts;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    pub tiers: Vec<TierStatus>,
    pub pools: Vec<PoolStatus>,
    /// Long-lived sandboxes count too, unless they are paused. In a fleet, those on every node do.
    pub tasks: TaskCounts,
    /// Absent unless the key oversees the host.
    pub host: Option<HostStatus>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TierStatus {
    pub tier: Tier,
    /// Absent for a tier that is disabled.
    pub runtime: Option<Runtime>,
    /// What its next sandbox would run on.
    pub versions: Option<Versions>,
    /// Why it cannot start sandboxes.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HostStatus {
    /// In a fleet, the node that answers.
    pub node: Option<Uuid>,
    pub capacity: Amounts,
    /// By the tasks and sandboxes that run.
    pub reserved: Amounts,
    /// Why the last reload was refused.
    pub reload_error: Option<String>,
}

impl Health {
    /// A tenant learns nothing of other tenants' tasks, or of the host's own affairs.
    pub async fn status(&self, caller: &Caller) -> Result<Status, Error> {
        let mut tiers = self.tier_statuses().await;
        let mut pools = self.prover.instances.pools.status();
        let oversees = caller.require_oversight().is_ok();
        if !oversees {
            pools.iter_mut().for_each(PoolStatus::redact);
            for error in tiers.iter_mut().filter_map(|tier| tier.error.as_mut()) {
                *error = "it cannot start sandboxes; an operator's key shows why".into();
            }
        }
        let tenant = caller.scope().tenant.filter(|_| !oversees);
        let tasks = self.cluster.counts(tenant).await?;
        Ok(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            tiers,
            pools,
            tasks,
            host: oversees.then(|| self.host_status()),
        })
    }

    pub(super) async fn tier_statuses(&self) -> Vec<TierStatus> {
        let config = self.config.get();
        let mut statuses = Vec::new();
        for tier in [Tier::Untrusted, Tier::Standard, Tier::Trusted] {
            let mut status =
                TierStatus { tier, runtime: config.tiers.runtime(tier), versions: None, error: None };
            if status.runtime.is_some() {
                match self.prover.condition_of(&config, tier).await {
                    Ok(versions) => status.versions = Some(versions),
                    Err(error) => status.error = Some(error),
                }
            }
            statuses.push(status);
        }
        statuses
    }

    pub(super) fn host_status(&self) -> HostStatus {
        HostStatus {
            node: self.cluster.node_id(),
            capacity: self.scheduler.capacity_when_idle().into(),
            reserved: self.scheduler.held().into(),
            reload_error: lock(&self.reload_error).clone(),
        }
    }
}
