//! The pools as `/v1/status` shows them.

use embercell_sys::threads::lock;
use embercell_types::record::{Runtime, Size};
use embercell_types::request::Tier;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::entry::Stage;
use super::keyed::Pool;
use super::pools::Pools;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PoolState {
    Full,
    Filling,
    /// By the pools' budget, or by the host's memory or disk.
    Limited,
    Failing,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PoolStatus {
    pub image: String,
    pub image_digest: Option<String>,
    pub tier: Tier,
    pub runtime: Option<Runtime>,
    /// Its name in `[sizes]`.
    pub size: Option<String>,
    pub resources: Option<Size>,
    pub state: PoolState,
    pub min: u32,
    pub max: u32,
    pub target: u32,
    pub ready: u32,
    pub spare: u32,
    pub starting: u32,
    pub charged_mib: u64,
    pub hits: Option<u64>,
    pub misses: Option<u64>,
    pub error: Option<PoolError>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PoolError {
    pub message: String,
    pub failures: u32,
    pub retry_in_seconds: u64,
}

impl PoolStatus {
    /// Removes what a tenant may not see. The counts cover all tenants, and a message can name the host's files.
    pub fn redact(&mut self) {
        (self.hits, self.misses) = (None, None);
        if let Some(error) = &mut self.error {
            error.message = "the pool cannot be refilled; an operator's key shows why".into();
        }
    }
}

impl Pools {
    pub fn status(&self) -> Vec<PoolStatus> {
        let host_has_capacity = self.host_has_capacity();
        let pools = lock(&self.pools);
        let left = self.budget_left(&pools).filter(|_| host_has_capacity);
        pools.iter().filter_map(|pool| self.status_of(pool, Some(pool.next_bytes()) <= left)).collect()
    }

    fn status_of(&self, pool: &Pool, has_capacity: bool) -> Option<PoolStatus> {
        let wanted = pool.config.as_ref()?;
        let config = &*self.config.get();
        let starting = pool.under_way();
        Some(PoolStatus {
            image: wanted.image(config).to_owned(),
            image_digest: pool.shape().map(|shape| shape.image_digest().to_string()),
            tier: wanted.tier,
            runtime: config.tiers.runtime(wanted.tier),
            size: wanted.size_name(config).map(String::from),
            resources: wanted.size(config),
            state: match pool.need() {
                _ if pool.error.is_some() => PoolState::Failing,
                _ if starting > 0 => PoolState::Filling,
                None => PoolState::Full,
                Some(_) if has_capacity => PoolState::Filling,
                Some(_) => PoolState::Limited,
            },
            min: pool.demand.min,
            max: pool.demand.max,
            target: pool.demand.target,
            ready: pool.at(Stage::Ready),
            spare: pool.count(|entry| entry.is_settled() && !entry.is_member()),
            starting,
            charged_mib: pool.memory_bytes() >> 20,
            hits: Some(pool.demand.hits),
            misses: Some(pool.demand.misses),
            error: pool.error.as_ref().map(|error| PoolError {
                message: error.message.clone(),
                failures: error.failures,
                retry_in_seconds: pool.retry_at.duration_since(Instant::now()).as_secs_f64().ceil() as u64,
            }),
        })
    }
}
