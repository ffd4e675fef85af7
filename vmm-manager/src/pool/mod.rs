//! Sandboxes that are made before a task asks for them. One that a task has claimed never comes back.

mod demand;
mod keeper;
mod rush;
mod slot;
mod status;
mod stock;

use std::sync::{Arc, Mutex};

use embercell_images::digest::Digest;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use self::rush::Rush;
use self::slot::{Slot, Stage};
pub use self::status::{PoolState, PoolStatus};
use self::stock::Stock;
use crate::config::{Config, mib_to_bytes};
use crate::host;
use crate::policy::{Profile, Shape};
use crate::runtime::Outlook;
use crate::sandbox::{Fault, Provider, Sandbox, not_started};
use crate::util::lock;

pub struct Pools {
    config: Config,
    provider: Arc<Provider>,
    pub rush: Rush,
    budget_bytes: u64,
    /// For each pool, so that one whose sandboxes hang as they start holds up no other.
    refills_at_once: u32,
    /// The configured pools, in order, and then the other shapes that were used lately.
    stocks: Mutex<Vec<Stock>>,
    /// Wakes the keeper.
    changed: Arc<Notify>,
}

impl Pools {
    /// They stay empty unless [`Self::keep`] runs.
    pub fn new(config: &Config, provider: Arc<Provider>) -> Self {
        Self {
            config: config.clone(),
            provider,
            rush: Rush::new(host::cpus(), config.start_timeout()),
            budget_bytes: mib_to_bytes(
                config.capacity.pool_memory_mib.unwrap_or_else(|| host::memory_mib() / 16),
            ),
            refills_at_once: host::cpus().div_ceil(2),
            stocks: Mutex::new(
                config.pools.iter().map(|pool| Stock::new(Some(pool.clone()), None)).collect(),
            ),
            changed: Arc::default(),
        }
    }

    /// The sandbox that is furthest along, or else a new one. Only the failure of a new one is the task's.
    pub async fn claim(&self, profile: &Profile) -> Result<Sandbox, Fault> {
        self.provider.runtimes.check_fit(profile.shape()).await.map_err(not_started)?;
        let (began, mut next) = (Instant::now(), self.take(profile.shape(), true));
        while let Some(slot) = next {
            match slot.claim().await {
                Ok(blank) => return Ok(blank.bind(profile)),
                Err(fault) => tracing::warn!(%fault, "passing over a sandbox that waited for a task"),
            }
            // The dead are passed over at once. Where one has hung, the others may have too.
            if began.elapsed() >= self.config.start_timeout() / 10 {
                self.drain_those(|stock| stock.shape.as_ref() == Some(profile.shape()));
                break;
            }
            next = self.take(profile.shape(), false);
        }
        self.provider.start(profile, Outlook::Unknown).await
    }

    fn take(&self, shape: &Shape, is_new_claim: bool) -> Option<Slot> {
        let mut stocks = lock(&self.stocks);
        let fits = |stock: &Stock| stock.shape.as_ref() == Some(shape);
        if !stocks.iter().any(fits) {
            stocks.push(Stock::new(None, Some(shape.clone())));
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

    /// Gives up the spares that are kept only because their image was used lately.
    pub fn forget(&self, image: &Digest) {
        let mut stocks = lock(&self.stocks);
        let has_it =
            |stock: &mut Stock| stock.shape.as_ref().is_some_and(|shape| shape.image_digest() == image);
        stocks.extract_if(self.config.pools.len().., has_it).for_each(drop);
    }

    /// For once the keeper has stopped.
    pub fn drain(&self) {
        self.drain_those(|_| true);
    }

    fn drain_those(&self, which: impl Fn(&Stock) -> bool) {
        lock(&self.stocks).iter_mut().filter(|stock| which(stock)).for_each(Stock::drain);
        self.changed.notify_one();
    }
}
