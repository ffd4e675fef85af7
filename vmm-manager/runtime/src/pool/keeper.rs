//! Keeps the pools filled, current and within the host's means, away from any request.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use embercell_policy::config::{self, Config, mib_to_bytes};
use embercell_policy::{ImageFacts, Shape};
use embercell_sys::host;
use embercell_sys::threads::lock;
use tokio::time::{Instant, MissedTickBehavior};

use super::Pools;
use super::slot::Slot;
use super::stock::{Need, ShapePool};
use crate::network;

/// Nothing signals that an image's name has moved, or that the host's memory runs low.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// How long, and how many, shapes that no pool is for keep a spare.
const SPARE_LIFETIME: Duration = Duration::from_secs(600);
const MOST_UNPOOLED: usize = 16;

/// The host keeps this part of its memory available. Pools grow only while it has twice as much.
const RESERVE_DIVISOR: u32 = 20;

impl Pools {
    pub async fn keep(&self) -> Infallible {
        let mut reviews = tokio::time::interval(REVIEW_EVERY);
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let reserve_mib = host::memory_mib() / RESERVE_DIVISOR;
        let (mut addresses, mut due_since, mut host_is_full) = (Vec::new(), None, false);
        let mut config = self.config.clone();
        loop {
            let (is_short, is_under_way) = self.tend();
            due_since = (is_short || is_under_way).then(|| due_since.unwrap_or_else(Instant::now));

            tokio::select! {
                biased;
                () = config.until_reloaded() => {
                    self.rearrange(&config.get());
                    reviews.reset_immediately();
                }
                _ = reviews.tick() => {
                    self.review(&mut addresses, reserve_mib);
                    host_is_full = false;
                }
                () = self.changed.notified() => {}
                () = self.throttle.until_lull(due_since.unwrap_or_else(Instant::now)), if is_short && !host_is_full => {
                    host_is_full = !self.host_has_capacity();
                    if !host_is_full {
                        self.refill();
                    }
                }
            }
        }
    }

    pub(super) fn host_has_capacity(&self) -> bool {
        host::available_memory_mib() > 2 * (host::memory_mib() / RESERVE_DIVISOR)
            && host::disk_for_sandboxes_mib(&self.config.get().state_dir) > 0
    }

    fn budget_bytes(&self) -> u64 {
        static USUAL_MIB: LazyLock<u32> = LazyLock::new(|| host::memory_mib() / 16);
        mib_to_bytes(self.config.get().capacity.pool_memory_mib.unwrap_or(*USUAL_MIB))
    }

    pub(super) fn budget_left(&self, stocks: &[ShapePool]) -> Option<u64> {
        self.budget_bytes().checked_sub(stocks.iter().map(ShapePool::memory_bytes).sum())
    }

    /// Returns whether some pool could be refilled, and whether one is being refilled.
    fn tend(&self) -> (bool, bool) {
        let stocks = &mut *lock(&self.stocks);
        stocks.iter_mut().for_each(|stock| stock.tend(&self.tier_health));
        // A member can turn out larger than was expected.
        while self.budget_left(stocks).is_none()
            && stocks.iter().all(|stock| stock.under_way() == 0)
            && shed_one(stocks)
        {}
        self.make_room_for_a_minimum(stocks);
        (self.neediest(stocks).is_some(), stocks.iter().any(|stock| stock.under_way() > 0))
    }

    /// At the cost of what others have beyond theirs.
    fn make_room_for_a_minimum(&self, stocks: &mut [ShapePool]) {
        let short = stocks
            .iter()
            .filter(|stock| stock.need() == Some(Need::Minimum) && stock.may_refill(self.refills_at_once));
        let Some(needed) = short.map(ShapePool::next_bytes).min() else { return };
        let untouchable: u64 = stocks.iter().map(ShapePool::bytes_within_minimum).sum();
        while untouchable + needed <= self.budget_bytes()
            && self.budget_left(stocks) < Some(needed)
            && shed_one(stocks)
        {}
    }

    fn neediest<'a>(&self, stocks: &'a mut [ShapePool]) -> Option<&'a mut ShapePool> {
        let left = self.budget_left(stocks)?;
        let needy = stocks
            .iter_mut()
            .filter(|stock| stock.need().is_some() && stock.may_refill(self.refills_at_once));
        let affordable = needy.filter(|stock| stock.next_bytes() <= left);
        affordable.min_by_key(|stock| (stock.need(), stock.count(Slot::is_member)))
    }

    fn refill(&self) {
        if let Some(stock) = self.neediest(&mut lock(&self.stocks)) {
            stock.refill(|shape| Slot::begin(Arc::clone(&self.provider), shape, Arc::clone(&self.changed)));
        }
    }

    /// A pool whose shape is as before keeps its members.
    pub(super) fn rearrange(&self, config: &Config) {
        let shapes: Vec<_> = config.pools.iter().map(|pool| self.shape_of(pool, config).ok()).collect();
        let stocks = &mut *lock(&self.stocks);
        let mut before = std::mem::take(stocks);
        for (pool, shape) in config.pools.iter().zip(shapes) {
            let same = before.iter().position(|stock| shape.is_some() && stock.shape == shape);
            let mut stock = same.map_or_else(|| ShapePool::new(shape), |index| before.remove(index));
            stock.assign(pool);
            stocks.push(stock);
        }
    }

    fn review(&self, addresses: &mut Vec<Ipv4Addr>, reserve_mib: u32) {
        // Only this task changes which pools there are, so they hold still while the lock is let go.
        let pools: Vec<_> = lock(&self.stocks).iter().filter_map(|stock| stock.pool.clone()).collect();
        let config = self.config.get();
        let shapes: Vec<_> = pools.iter().map(|pool| self.shape_of(pool, &config)).collect();
        let readdressed =
            network::host_addresses().is_ok_and(|now| std::mem::replace(addresses, now) != *addresses);
        let shortfall_bytes = mib_to_bytes(reserve_mib.saturating_sub(host::available_memory_mib()));

        let stocks = &mut *lock(&self.stocks);
        for (stock, shape) in stocks.iter_mut().zip(shapes) {
            stock.demand.age();
            if stock.shape.as_ref() != shape.as_ref().ok() {
                stock.reshape(shape.clone().ok());
            }
            if let Some(message) = shape.err().filter(|_| stock.retry_at <= Instant::now()) {
                stock.note_failure(message);
            }
        }
        let mut unpooled = stocks.split_off(pools.len());
        let is_pooled = |other: &ShapePool| stocks.iter().any(|stock| stock.shape == other.shape);
        unpooled.retain(|stock| stock.last_claim.elapsed() < SPARE_LIFETIME && !is_pooled(stock));
        unpooled.sort_by_key(|stock| Reverse(stock.last_claim));
        stocks.extend(unpooled.into_iter().take(MOST_UNPOOLED));

        if readdressed {
            stocks.iter_mut().for_each(ShapePool::drain);
        }
        let held = |stocks: &[ShapePool]| stocks.iter().map(ShapePool::memory_bytes).sum::<u64>();
        let allowed = held(stocks).saturating_sub(shortfall_bytes);
        while held(stocks) > allowed && shed_one(stocks) {}
    }

    fn shape_of(&self, pool: &config::Pool, config: &Config) -> Result<Shape, String> {
        let name = pool.image(config);
        let image = self.provider.catalog.open(name).map_err(|error| error.to_string())?;
        let (named, image) =
            image.ok_or_else(|| format!("there is no image named {name:?} in the catalog"))?;
        let size = pool.size(config).ok_or("it has no size")?;
        Shape::resolve(pool.tier, size, &ImageFacts::of(&named, image.accounts()), config)
            .map_err(|refusal| refusal.to_string())
    }
}

/// From the pool that is furthest above its minimum. Returns whether there was any.
fn shed_one(stocks: &mut [ShapePool]) -> bool {
    let surplus = |stock: &&mut ShapePool| i64::from(stock.count(|_| true)) - i64::from(stock.demand.min);
    stocks
        .iter_mut()
        .filter(|stock| stock.memory_bytes() > 0)
        .max_by_key(surplus)
        .map(ShapePool::shed)
        .is_some()
}
