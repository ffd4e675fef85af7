//! The config that is in force, and the keys that a reload cannot change.

use std::sync::Arc;

use tokio::sync::watch;

use super::settings::Config;

/// The current config, which follows reloads. Call [`Self::get`] once for each decision, so that the decision
/// rests on one version.
#[derive(Clone)]
pub struct Current(watch::Receiver<Arc<Config>>);

impl Current {
    pub fn following(source: &watch::Sender<Arc<Config>>) -> Self {
        Self(source.subscribe())
    }

    pub fn get(&self) -> Arc<Config> {
        Arc::clone(&self.0.borrow())
    }

    pub async fn until_reloaded(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Config {
    /// Returns the keys that differ in `new` and are read only at startup.
    pub fn needing_restart(&self, new: &Self) -> Vec<&'static str> {
        let differences = [
            ("listen", self.listen != new.listen),
            ("whether there is [tls]", self.tls.is_some() != new.tls.is_some()),
            ("state_dir", self.state_dir != new.state_dir),
            ("assets_dir", self.assets_dir != new.assets_dir),
            ("database_url", self.database_url != new.database_url),
            ("object_store_url", self.object_store_url != new.object_store_url),
            ("[fleet]", self.fleet != new.fleet),
            ("receipt_key_file", self.receipt_key_file != new.receipt_key_file),
            ("allow_outdated_runtime", self.allow_outdated_runtime != new.allow_outdated_runtime),
            ("start_timeout_seconds", self.start_timeout_seconds != new.start_timeout_seconds),
            ("log_format", self.log_format != new.log_format),
            ("[http]", self.http != new.http),
            ("ports.domain", self.ports.domain != new.ports.domain),
            ("capacity.burst_memory_mib", self.capacity.burst_memory_mib != new.capacity.burst_memory_mib),
            ("capacity.snapshots_mib", self.capacity.snapshots_mib != new.capacity.snapshots_mib),
        ];
        differences.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_that_is_read_once_is_named() {
        let changed = |text| Config::default().needing_restart(&Config::parse(text).unwrap());
        for (text, key) in [
            ("listen = '127.0.0.1:1'", "listen"),
            ("tls = { certificate_file = '/a', key_file = '/b' }", "whether there is [tls]"),
            ("state_dir = '/a'", "state_dir"),
            ("assets_dir = '/a'", "assets_dir"),
            ("receipt_key_file = '/a'", "receipt_key_file"),
            ("allow_outdated_runtime = true", "allow_outdated_runtime"),
            ("start_timeout_seconds = 1", "start_timeout_seconds"),
            ("log_format = 'json'", "log_format"),
            ("fleet.lease_seconds = 9", "[fleet]"),
            ("http.idle_seconds = 1", "[http]"),
            ("ports.domain = 'a.test'", "ports.domain"),
            ("capacity.snapshots_mib = 1", "capacity.snapshots_mib"),
        ] {
            assert_eq!(changed(text), [key]);
        }
        assert_eq!(changed("pools = []\negress.allow = ['a.test']\ncapacity.cpus = 1"), [""; 0]);
    }
}
