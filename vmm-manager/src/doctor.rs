//! How well this host is hardened. Nothing here stops a start; `embercell doctor` reports it.

use std::fs;

use serde::Serialize;

use crate::assets::{firecracker, gvisor};
use crate::config::Config;
use crate::host::{self, CgroupVersion, Unfit};
use crate::record::Runtime;
use crate::request::spelled_as_in_json;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// It works, and is weaker than it could be.
    Warning,
    /// `serve` would not start.
    Failed,
}

spelled_as_in_json!(Status);

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn ok(name: &str, detail: impl ToString) -> Self {
        Self { name: name.into(), status: Status::Ok, detail: detail.to_string(), remedy: None }
    }

    pub fn not_ok(status: Status, name: &str, detail: impl ToString, remedy: &str) -> Self {
        Self { status, remedy: Some(remedy.into()), ..Self::ok(name, detail) }
    }

    fn unfit(status: Status, name: &str, Unfit { cause, remedy }: Unfit) -> Self {
        Self::not_ok(status, name, cause, remedy)
    }
}

pub fn host_checks(config: &Config) -> Vec<Check> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let needs_kvm = config.tiers.uses(Runtime::Firecracker);
    let mut checks = vec![
        match host::check_kvm() {
            Ok(()) => Check::ok("kvm", "the CPU and /dev/kvm offer it"),
            Err(unfit) if needs_kvm => Check::unfit(Status::Failed, "kvm", unfit),
            Err(unfit) => Check::not_ok(
                Status::Warning,
                "kvm",
                unfit.cause,
                "run untrusted code in microVMs, on a host with KVM",
            ),
        },
        match host::cgroup_version() {
            Ok(CgroupVersion::V2) => Check::ok("cgroups", "v2"),
            Ok(CgroupVersion::V1) => {
                let detail = "v1: restores are slower, and gVisor's disk rate holds only on average";
                Check::not_ok(
                    Status::Warning,
                    "cgroups",
                    detail,
                    "boot with systemd.unified_cgroup_hierarchy=1",
                )
            }
            Err(unfit) => Check::unfit(Status::Failed, "cgroups", unfit),
        },
    ];
    checks.extend(sharing(
        &read("/proc/swaps"),
        &read("/sys/kernel/mm/ksm/run"),
        &read("/sys/devices/system/cpu/smt/active"),
    ));
    checks.extend(needs_kvm.then(|| firecracker_version(config)));
    checks.extend(config.tiers.uses(Runtime::Gvisor).then(|| runsc_age(config)));
    checks
}

/// The ways in which one sandbox's data comes near another's, or the disk.
fn sharing(swaps: &str, ksm_run: &str, smt_active: &str) -> [Check; 3] {
    [
        (
            "swap",
            swaps.lines().count() > 1,
            "on: tasks' data can reach the disk",
            "run `swapoff -a`, and remove swap from /etc/fstab",
        ),
        (
            "ksm",
            ksm_run.trim() == "1",
            "on: merged pages leak between sandboxes",
            "write 2 to /sys/kernel/mm/ksm/run",
        ),
        (
            "smt",
            smt_active.trim() == "1",
            "on: sandboxes that share a core can spy on each other",
            "boot with nosmt",
        ),
    ]
    .map(
        |(name, is_on, risk, remedy)| {
            if is_on { Check::not_ok(Status::Warning, name, risk, remedy) } else { Check::ok(name, "off") }
        },
    )
}

fn firecracker_version(config: &Config) -> Check {
    let (name, pinned) = ("firecracker", firecracker::PINNED);
    let remedy = "run `embercell setup` with allow_outdated_runtime = false";
    match firecracker::Release::require(&config.assets_dir, config.allow_outdated_runtime) {
        Ok(release) if *release.version() >= pinned => Check::ok(name, release.version()),
        Ok(release) => Check::not_ok(
            Status::Warning,
            name,
            format!("{}, older than the pinned {pinned}", release.version()),
            remedy,
        ),
        Err(error) => Check::not_ok(Status::Failed, name, error, remedy),
    }
}

fn runsc_age(config: &Config) -> Check {
    let (name, remedy) = ("runsc", "install a current release with `embercell setup --only runsc`");
    match gvisor::Release::require(&config.assets_dir) {
        Ok(release) => {
            let detail = format!("released {}, {} days ago", release.released(), release.age_days());
            if release.is_outdated() {
                Check::not_ok(Status::Warning, name, detail, remedy)
            } else {
                Check::ok(name, detail)
            }
        }
        Err(error) => Check::not_ok(Status::Failed, name, error, "run `embercell setup`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swap_ksm_and_smt_are_each_a_warning_with_a_remedy() {
        assert!(sharing("Filename Type\n", "2\n", "").iter().all(|check| check.status == Status::Ok));
        let checks = sharing("Filename Type\n/swapfile file\n", "1\n", "1\n");
        assert!(checks.iter().all(|check| check.status == Status::Warning && check.remedy.is_some()));
    }
}
