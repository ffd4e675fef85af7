//! The answer to `/metrics`: the counters, and gauges that are read off the daemon at that moment.

use std::io;

use embercell_policy::Caller;
use embercell_runtime::pool::{PoolState, PoolStatus};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::health::Health;
use super::status::{HostStatus, TierStatus};
use crate::error::Error;
use crate::metrics::{Labels, label};

struct Gauges(Registry);

impl Gauges {
    fn each(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX));
        }
        self.0.register(name, help, family);
    }

    fn one(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        self.0.register(name, help, gauge);
    }

    fn of_host(&mut self, HostStatus { capacity, reserved, reload_error, .. }: HostStatus) {
        self.one("reload_failed", "Whether the last reload was refused", reload_error.is_some().into());
        for (kind, whose, amounts) in [("capacity", "may have", capacity), ("reserved", "hold", reserved)] {
            for (unit, what, value) in [
                ("cpus", "CPUs", amounts.cpus),
                ("memory_bytes", "Memory", amounts.memory_mib << 20),
                ("disk_bytes", "Disk", amounts.disk_mib << 20),
            ] {
                self.one(
                    &format!("{kind}_{unit}"),
                    &format!("{what} that tasks and sandboxes {whose}"),
                    value,
                );
            }
        }
    }

    fn of_tiers(&mut self, tiers: &[TierStatus]) {
        let up = tiers.iter().filter_map(|status| {
            let labels = [label("tier", status.tier), label("runtime", status.runtime?)];
            Some((labels.concat(), status.error.is_none().into()))
        });
        self.each("tier_up", "Whether the tier can start sandboxes", up);
    }

    fn of_pools(&mut self, pools: &[PoolStatus]) {
        let labels = |pool: &PoolStatus| {
            [
                label("image", &pool.image),
                label("tier", pool.tier),
                label("size", pool.size.as_deref().unwrap_or("")),
            ]
            .concat()
        };
        let mut each = |name, help, value: fn(&PoolStatus) -> u64| {
            self.each(name, help, pools.iter().map(|pool| (labels(pool), value(pool))));
        };
        each("pool_ready", "Sandboxes that wait for a task", |pool| pool.ready.into());
        each("pool_target", "How many should wait", |pool| pool.target.into());
        each("pool_memory_bytes", "What those that wait are charged", |pool| pool.charged_mib << 20);
        each("pool_failing", "Whether it cannot be refilled", |pool| {
            (pool.state == PoolState::Failing).into()
        });
        let claims = Family::<Labels, Counter>::default();
        for pool in pools {
            for (result, count) in [("hit", pool.hits), ("miss", pool.misses)] {
                claims
                    .get_or_create(&[labels(pool), label("result", result)].concat())
                    .inc_by(count.unwrap_or(0));
            }
        }
        self.0.register("pool_claims", "Claims, by whether a sandbox was ready", claims);
    }
}

impl Health {
    /// In the OpenMetrics text format.
    pub async fn scrape(&self, caller: &Caller) -> Result<String, Error> {
        caller.require_oversight()?;
        let counts = self.scheduler.counts(None);
        let mut gauges = Gauges(Registry::with_prefix("embercell"));
        gauges.each("build_info", "The release", [(label("version", env!("CARGO_PKG_VERSION")), 1)]);
        gauges.one("ready", "Whether /readyz passes", self.check_ready().await.is_ok().into());
        gauges.one("work_queued", "Tasks and sandboxes that wait", counts.queued as u64);
        gauges.one("queue_limit", "How many may wait", self.config.get().capacity.queued_tasks.into());
        gauges.one("work_running", "Tasks and sandboxes that run or are starting", counts.running as u64);
        let sandboxes = self.registry.count_by_state().map(|(state, count)| (label("state", state), count));
        gauges.each("sandboxes", "Long-lived sandboxes that have not ended", sandboxes);
        gauges.one("free_disk_bytes", "What is free under state_dir", self.disk.free_mib() << 20);
        gauges.of_host(self.host_status());
        gauges.of_tiers(&self.tier_statuses().await);
        gauges.of_pools(&self.prover.instances.pools.status());
        for gauge in self.cluster.gauges().await? {
            gauges.each(gauge.name, gauge.help, gauge.values);
        }
        self.metrics.register_in(&mut gauges.0);
        let mut text = String::new();
        encode(&mut text, &gauges.0).map_err(io::Error::other)?;
        Ok(text)
    }
}
