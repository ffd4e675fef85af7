//! Sandboxes that are made before a task asks for them. One that a task has claimed never comes back.

mod demand;
mod keeper;
mod slot;
mod status;
mod stock;
mod throttle;
mod tier_health;

use std::sync::{Arc, Mutex};

use embercell_policy::config::Current;
use embercell_policy::{Profile, Shape};
use embercell_sys::host;
use embercell_sys::threads::lock;
use embercell_types::digest::Digest;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::slot::{Slot, Stage};
use self::stock::ShapePool;
use crate::guest::{Fault, Guest, Provider, not_started};
use crate::machines::ExpectedUse;

pub use self::status::{PoolState, PoolStatus};
pub use self::throttle::RefillThrottle;
pub use self::tier_health::TierHealth;

pub struct Pools {
    config: Current,
    provider: Arc<Provider>,
    pub throttle: RefillThrottle,
    pub tier_health: TierHealth,
    /// For each pool, so that one whose sandboxes hang as they start holds up no other.
    refills_at_once: u32,
    /// The configured pools, in order, and then the other shapes that were used lately.
    stocks: Mutex<Vec<ShapePool>>,
    /// Wakes the keeper.
    changed: Arc<Notify>,
}

impl Pools {
    /// They stay empty unless [`Self::keep`] runs.
    pub fn new(current: &Current, provider: Arc<Provider>) -> Self {
        let config = current.get();
        let pools = Self {
            config: current.clone(),
            provider,
            throttle: RefillThrottle::new(host::cpus(), config.start_timeout()),
            tier_health: TierHealth::default(),
            refills_at_once: host::cpus().div_ceil(2),
            stocks: Mutex::default(),
            changed: Arc::default(),
        };
        pools.rearrange(&config);
        pools
    }

    /// The sandbox that is furthest along, or else a new one. Only the failure of a new one is the task's.
    pub async fn claim(&self, profile: &Profile) -> Result<Guest, Fault> {
        self.provider.runtimes.check_fit(profile.shape()).await.map_err(not_started)?;
        let (began, mut next) = (Instant::now(), self.take(profile.shape(), true));
        while let Some(slot) = next {
            match slot.claim().await {
                Ok(warm) => return Ok(warm.bind(profile)),
                Err(fault) => tracing::warn!(%fault, "passing over a sandbox that waited for a task"),
            }
            // The dead are passed over at once. Where one has hung, the others may have too.
            if began.elapsed() >= self.config.get().start_timeout() / 10 {
                self.drain_those(|stock| stock.shape.as_ref() == Some(profile.shape()));
                break;
            }
            next = self.take(profile.shape(), false);
        }
        let started = self.provider.start(profile, ExpectedUse::Unknown).await;
        self.tier_health.note_start(profile.shape().tier(), started.is_ok());
        started
    }

    fn take(&self, shape: &Shape, is_new_claim: bool) -> Option<Slot> {
        let mut stocks = lock(&self.stocks);
        let fits = |stock: &ShapePool| stock.shape.as_ref() == Some(shape);
        if !stocks.iter().any(fits) {
            stocks.push(ShapePool::new(Some(shape.clone())));
        }
        // Two names can lead to one image.
        let stock =
            stocks.iter_mut().rev().filter(|stock| fits(stock)).max_by_key(|stock| stock.furthest_stage())?;
        if is_new_claim {
            stock.demand.note_claim(stock.at(Stage::Ready));
            stock.last_claim = Instant::now();
        }
        self.changed.notify_one();
        stock.take()
    }

    /// Those that a claim would find a sandbox ready for.
    pub fn warm_shapes(&self) -> Vec<Shape> {
        let stocks = lock(&self.stocks);
        stocks
            .iter()
            .filter(|stock| stock.at(Stage::Ready) > 0)
            .filter_map(|stock| stock.shape.clone())
            .collect()
    }

    pub fn is_warm(&self, shape: &Shape) -> bool {
        self.warm_shapes().contains(shape)
    }

    /// Gives up the spares that are kept only because their image was used lately.
    pub fn forget(&self, image: &Digest) {
        let has_it =
            |stock: &ShapePool| stock.shape.as_ref().is_some_and(|shape| shape.image_digest() == image);
        lock(&self.stocks).retain(|stock| stock.pool.is_some() || !has_it(stock));
    }

    /// The keeper fills them again, unless it has stopped.
    pub fn drain(&self) {
        self.drain_those(|_| true);
    }

    fn drain_those(&self, which: impl Fn(&ShapePool) -> bool) {
        lock(&self.stocks).iter_mut().filter(|stock| which(stock)).for_each(ShapePool::drain);
        self.changed.notify_one();
    }
}
