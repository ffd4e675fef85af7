//! The pools as `/v1/status` shows them.

use embercell_sys::threads::lock;
use embercell_types::record::{Runtime, Size};
use embercell_types::request::Tier;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Pools;
use super::slot::Stage;
use super::stock::ShapePool;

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
    /// For a tenant. The counts tell of all tenants, and a message can name the host's files.
    pub fn redact(&mut self) {
        (self.hits, self.misses) = (None, None);
        if let Some(error) = &mut self.error {
            error.message = "the pool cannot be refilled; an operator's key shows why".into();
        }
    }
}

impl Pools {
    pub fn status(&self) -> Vec<PoolStatus> {
        let (host_has_capacity, stocks) = (self.host_has_capacity(), lock(&self.stocks));
        let left = self.budget_left(&stocks).filter(|_| host_has_capacity);
        stocks.iter().filter_map(|stock| self.status_of(stock, Some(stock.next_bytes()) <= left)).collect()
    }

    fn status_of(&self, stock: &ShapePool, has_capacity: bool) -> Option<PoolStatus> {
        let (pool, config, starting) = (stock.pool.as_ref()?, &*self.config.get(), stock.under_way());
        Some(PoolStatus {
            image: pool.image(config).to_owned(),
            image_digest: stock.shape.as_ref().map(|shape| shape.image_digest().to_string()),
            tier: pool.tier,
            runtime: config.tiers.runtime(pool.tier),
            size: pool.size_name(config).map(String::from),
            resources: pool.size(config),
            state: match stock.need() {
                _ if stock.trouble.is_some() => PoolState::Failing,
                _ if starting > 0 => PoolState::Filling,
                None => PoolState::Full,
                Some(_) if has_capacity => PoolState::Filling,
                Some(_) => PoolState::Limited,
            },
            min: stock.demand.min,
            max: stock.demand.max,
            target: stock.demand.target,
            ready: stock.at(Stage::Ready),
            spare: stock.count(|slot| slot.is_at_rest() && !slot.is_member()),
            starting,
            charged_mib: stock.memory_bytes() >> 20,
            hits: Some(stock.demand.hits),
            misses: Some(stock.demand.misses),
            error: stock.trouble.as_ref().map(|trouble| PoolError {
                message: trouble.message.clone(),
                failures: trouble.failures,
                retry_in_seconds: stock.retry_at.duration_since(Instant::now()).as_secs_f64().ceil() as u64,
            }),
        })
    }
}
