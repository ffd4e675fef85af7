//! The tiers whose last sandbox did not start. An image may be at fault, so a tier is down only once a test sandbox
//! fails too.

use std::collections::BTreeMap;
use std::sync::Mutex;

use embercell_sys::threads::lock;
use embercell_types::request::Tier;

/// Each suspect tier, and why its test sandbox failed, if it has.
#[derive(Default)]
pub struct TierHealth(Mutex<BTreeMap<Tier, Option<String>>>);

impl TierHealth {
    pub fn note_start(&self, tier: Tier, has_started: bool) {
        let mut tier_health = lock(&self.0);
        match has_started {
            true => _ = tier_health.remove(&tier),
            false => _ = tier_health.entry(tier).or_default(),
        }
    }

    pub fn tiers(&self) -> Vec<Tier> {
        lock(&self.0).keys().copied().collect()
    }

    pub fn confirm(&self, tier: Tier, cause: String) {
        lock(&self.0).insert(tier, Some(cause));
    }

    pub fn confirmed(&self, tier: Tier) -> Option<String> {
        lock(&self.0).get(&tier).cloned().flatten()
    }
}
