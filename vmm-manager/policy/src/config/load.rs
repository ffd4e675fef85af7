//! Reads the config file, and reports all its mistakes in one run.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde_path_to_error::Segment;
use toml::{Table, Value};

use super::settings::Config;

pub const DEFAULT_PATH: &str = "/etc/embercell/embercell.toml";

#[derive(Debug, thiserror::Error)]
#[error("cannot use the config file {}:\n  {}", path.display(), mistakes.join("\n  "))]
pub struct ConfigError {
    path: PathBuf,
    mistakes: Vec<String>,
}

impl Config {
    /// Loads the file `named`, which must exist, or else the default file, which need not.
    pub fn load(named: Option<&Path>) -> Result<Self, ConfigError> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        let parsed = match std::fs::read_to_string(path) {
            Ok(text) => Self::parse(&text),
            Err(error) if named.is_none() && error.kind() == std::io::ErrorKind::NotFound => Self::parse(""),
            Err(error) => Err(vec![error.to_string()]),
        };
        parsed.map_err(|mistakes| ConfigError { path: path.to_owned(), mistakes })
    }

    pub fn parse(text: &str) -> Result<Self, Vec<String>> {
        let mut table: Table = text.parse().map_err(|error| vec![syntax_mistake(text, &error)])?;
        let mut mistakes = Vec::new();
        for [set, other] in [["database_url", "object_store_url"], ["object_store_url", "database_url"]] {
            if table.contains_key(set) && !table.contains_key(other) {
                mistakes.push(format!("{other}: must be set, because {set} is; a fleet needs both"));
            }
        }
        // serde stops at the first mistake, so each is cut out in turn to reveal the next.
        let config: Self = loop {
            match serde_path_to_error::deserialize(table.clone()) {
                Ok(config) => break config,
                Err(error) => {
                    mistakes.push(match error.path().to_string().as_str() {
                        "pools" => "pools: must be a list; begin each pool with [[pools]]".to_owned(),
                        path if path.ends_with(".password") => {
                            format!("{path}: must be a string, beside a username")
                        }
                        path => format!("{path}: {}", error.inner().message()),
                    });
                    if !remove(&mut table, &error.path().iter().collect::<Vec<_>>()) {
                        return Err(mistakes);
                    }
                }
            }
        };
        mistakes.extend(config.contradictions());
        if mistakes.is_empty() { Ok(config) } else { Err(mistakes) }
    }

    fn contradictions(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut within = |key: &str, value: u32, range: RangeInclusive<u32>| {
            if !range.contains(&value) {
                found.push(format!("{key}: must be from {} to {}, not {value}", range.start(), range.end()));
            }
        };
        let limits = &self.limits;
        let capacity = &self.capacity;
        let any = 1..=u32::MAX;
        within("start_timeout_seconds", self.start_timeout_seconds, 1..=3600);
        within("limits.timeout_seconds", limits.timeout_seconds, any.clone());
        within("defaults.timeout_seconds", self.defaults.timeout_seconds, 1..=limits.timeout_seconds.max(1));
        within("limits.ttl_seconds", limits.ttl_seconds, any.clone());
        within("defaults.ttl_seconds", self.defaults.ttl_seconds, any.clone());
        within("limits.processes", limits.processes, 1..=32_000);
        within("limits.artifact_files", limits.artifact_files, 0..=100_000);
        within("limits.egress_connections", limits.egress_connections, 1..=65_535);
        within("limits.egress_connections_per_second", limits.egress_connections_per_second, any.clone());

        within("limits.dns_queries_per_second", limits.dns_queries_per_second, any.clone());
        within("limits.egress_mib_per_second", limits.egress_mib_per_second, any.clone());
        within("limits.image_mib", limits.image_mib, any.clone());
        within("limits.image_files", limits.image_files, any.clone());
        within("limits.image_expansion", limits.image_expansion, any.clone());
        within("limits.import_seconds", limits.import_seconds, any.clone());
        within("retention.task_seconds", self.retention.task_seconds.unwrap_or(1), any.clone());
        within("retention.tasks_mib", self.retention.tasks_mib.unwrap_or(1), any.clone());
        // With less than a minute, the audit entry that records a pruning would itself be pruned at once.
        within("retention.audit_seconds", self.retention.audit_seconds.unwrap_or(60), 60..=u32::MAX);
        within("fleet.lease_seconds", self.fleet.lease_seconds, 5..=3600);
        within("fleet.database_connections", self.fleet.database_connections, 2..=1000);
        within("http.connections", self.http.connections, 1..=1_000_000);
        within("http.idle_seconds", self.http.idle_seconds, 1..=86_400);
        within("capacity.cpus", capacity.cpus.unwrap_or(1), any.clone());
        within("capacity.memory_mib", capacity.memory_mib.unwrap_or(1), any.clone());
        within("capacity.disk_mib", capacity.disk_mib.unwrap_or(1), any.clone());
        within("limits.disk_mib_per_second", limits.disk_mib_per_second, any.clone());
        within("limits.disk_operations_per_second", limits.disk_operations_per_second, 10..=u32::MAX);
        within("capacity.queued_tasks", capacity.queued_tasks, any);
        for (name, size) in &self.sizes {
            within(&format!("sizes.{name}.cpus"), size.cpus, 1..=32);
            within(&format!("sizes.{name}.memory_mib"), size.memory_mib, 128..=1 << 20);
            within(&format!("sizes.{name}.disk_mib"), size.disk_mib, 16..=1 << 30);
        }
        found.extend(self.tiers.inversion());
        found.extend(self.registries.mistakes());
        found.extend(self.ports.mistake());
        found.extend(self.fleet.mistakes());
        let ceiling = self.egress.ceiling();
        for entry in self.e2b.allow.iter().filter(|entry| ceiling.admits(entry).is_err()) {
            found.push(format!("e2b.allow: {entry} is beyond [egress]"));
        }
        if self.e2b.allow_internet && !ceiling.allow_internet {
            found.push("e2b.allow_internet: it is off in [egress]".into());
        }
        found.extend(super::pools::mistakes(self));
        found.extend(
            self.egress.ceiling().mistakes().map(|(list, mistake)| format!("egress.{list}: {mistake}")),
        );
        found.extend(self.quotas.impossible().map(|name| format!("quotas.{name}: must be at least 1")));
        if self.smallest_size(&self.defaults.resources).is_none() {
            found.push("sizes: none is large enough for defaults.resources".into());
        }
        let paths = [
            ("state_dir", Some(&self.state_dir)),
            ("assets_dir", Some(&self.assets_dir)),
            ("secrets_key_file", self.secrets_key_file.as_ref()),
            ("receipt_key_file", self.receipt_key_file.as_ref()),
            ("egress.ca_file", self.egress.ca_file.as_ref()),
        ];
        for (key, path) in paths {
            if let Some(path) = path.filter(|path| !path.is_absolute()) {
                found.push(format!("{key}: must be an absolute path, not {path:?}"));
            }
        }
        if !self.listen.ip().is_loopback() && self.tls.is_none() && !self.allow_plain_http {
            found.push(format!(
                "listen: keys would cross the network in the clear on {}; set [tls], or allow_plain_http = true",
                self.listen
            ));
        }
        found
    }
}

/// Formats a syntax error. toml's own message quotes the line, so it is not used if it may show a password.
fn syntax_mistake(text: &str, error: &toml::de::Error) -> String {
    let usual = error.to_string();
    match error
        .span()
        .filter(|_| usual.contains('@') || usual.contains("password"))
        .and_then(|span| text.get(..span.start))
    {
        Some(before) => format!("line {}: {}", before.matches('\n').count() + 1, error.message()),
        None => usual,
    }
}

fn remove(table: &mut Table, path: &[&Segment]) -> bool {
    let [Segment::Map { key }, rest @ ..] = path else { return false };
    match (table.get_mut(key), rest) {
        (Some(Value::Table(inner)), [_, ..]) => remove(inner, rest),
        (Some(Value::Array(items)), [Segment::Seq { index }, rest @ ..]) if !rest.is_empty() => {
            items.get_mut(*index).and_then(Value::as_table_mut).is_some_and(|inner| remove(inner, rest))
        }
        _ => table.remove(key).is_some(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_file_listens_on_loopback() {
        assert_eq!(Config::parse("").unwrap().listen.to_string(), "127.0.0.1:7070");
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let config =
            Config::parse("\u{feff}listen = \"127.0.0.1:1\"\r\n[limits]\r\nprocesses = 7\r\n").unwrap();
        assert_eq!((config.listen.port(), config.limits.processes), (1, 7));
    }

    #[test]
    fn an_unknown_or_weakening_tier_setting_is_named() {
        for (text, named) in [
            ("tiers.sandboxed.runtime = 'gvisor'", "sandboxed"),
            ("tiers.standard.runtime = 'none'", "none"),
            ("tiers.untrusted.runtime = 'disabled'", "disabled"),
            ("tiers.trusted.runtim = 'gvisor'", "runtim"),
            ("tiers.trusted.runtime = 'firecracker'", "tiers.standard.runtime: gvisor is weaker"),
        ] {
            assert!(Config::parse(text).unwrap_err()[0].contains(named), "{text}");
        }
    }

    #[test]
    fn a_mistake_in_egress_is_named_and_shows_no_password() {
        for (text, named) in [
            ("allow = ['a.test', 'https://b.test']", "egress.allow[1]"),
            ("allow = ['10.0.0.0/8']", "allow_private"),
            ("allow_private = ['169.254.169.254']", "metadata"),
            ("deny = ['a.test']", "egress.deny[0]"),
            ("resolvers = ['a.test']", "egress.resolvers"),
            ("proxy = 'https://me:hunter2@proxy.test:1'", "egress.proxy"),
            ("proxy = http://me:hunter2@proxy.test:1", "line 2"),
        ] {
            let mistake = &Config::parse(&format!("[egress]\n{text}")).unwrap_err()[0];
            assert!(mistake.contains(named) && !mistake.contains("hunter2"), "{mistake}");
        }
    }

    #[test]
    fn a_mistake_in_registries_is_named_and_shows_no_password() {
        for (text, named) in [
            ("allow = ['python']", "registries.allow"),
            ("allow = ['https://r.test']", "registries.allow"),
            ("allow_private = ['169.254.169.254']", "metadata"),
            ("hosts.'index.docker.io'.plain_http = true", "docker.io"),
            ("hosts.'r.test'.password = '2222'", "username"),
            ("hosts.'r.test'.password = 2222", "password"),
            ("hosts.'r.test'.password = x2222", "line 2"),
        ] {
            let mistake = &Config::parse(&format!("[registries]\n{text}")).unwrap_err()[0];
            assert!(mistake.contains(named) && !mistake.contains("2222"), "{mistake}");
        }
    }

    #[test]
    fn every_mistake_is_named_in_one_run() {
        let text = r#"
            lisen = "127.0.0.1:1"
            listen = "0.0.0.0:1"
            state_dir = "relative"
            tiers.untrusted.runtime = "docker"
            limits.processes = "many"
            sizes.tiny = { cpus = 1, memory_mib = 1, disk_mib = 64, gpus = 1 }
        "#;
        let mut keys: Vec<String> = Config::parse(text).unwrap_err();
        keys.iter_mut().for_each(|mistake| mistake.truncate(mistake.find(':').unwrap()));
        keys.sort();
        let expected = "limits.processes lisen listen sizes.tiny.gpus sizes.tiny.memory_mib state_dir tiers.untrusted.runtime";
        assert_eq!(keys.join(" "), expected);
    }
}
