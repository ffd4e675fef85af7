//! How well this host is hardened. Nothing here stops a start; `embercell doctor` reports it.

use std::fs;

use embercell_policy::config::Config;
use embercell_sys::host::{self, CgroupVersion, HostCheckError};
use embercell_types::record::Runtime;
use embercell_types::text::spelled_as_in_json;
use serde::Serialize;

use crate::assets::{firecracker, gvisor};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// It works, and is weaker or slower than it could be.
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

    fn unfit(status: Status, name: &str, HostCheckError { cause, remedy }: HostCheckError) -> Self {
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
    checks.extend(needs_kvm.then(|| {
        vm_starts(&StartSettings {
            kernel_release: &read("/proc/sys/kernel/osrelease"),
            mounts: &read("/proc/mounts"),
            nx_huge_pages: &read("/sys/module/kvm/parameters/nx_huge_pages"),
            itlb_multihit: &read("/sys/devices/system/cpu/vulnerabilities/itlb_multihit"),
        })
    }));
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

/// What the kernel's files say of the settings that decide how fast a VM starts.
#[derive(Clone, Copy)]
struct StartSettings<'a> {
    kernel_release: &'a str,
    mounts: &'a str,
    nx_huge_pages: &'a str,
    itlb_multihit: &'a str,
}

/// Since Linux 6.0, moving a task into a cgroup waits for an RCU grace period unless the hierarchy has `favordynmods`.
/// KVM moves a worker for each new VM, unless `nx_huge_pages` is `never`. Firecracker's guide asks for either.
fn vm_starts(settings: &StartSettings) -> Check {
    let name = "vm starts";
    let major: Option<u32> = settings.kernel_release.split('.').next().and_then(|major| major.parse().ok());
    let cgroup_mounts =
        settings.mounts.lines().filter_map(|line| match Vec::from_iter(line.split(' '))[..] {
            [_, path, "cgroup" | "cgroup2", options, ..] if path.starts_with(host::CGROUP_ROOT) => {
                Some((path, options))
            }
            _ => None,
        });
    let cgroup_mounts = Vec::from_iter(cgroup_mounts);
    if major.is_some_and(|major| major < 6) {
        return Check::ok(name, "this kernel moves tasks between cgroups quickly");
    }
    if cgroup_mounts.iter().any(|(_, options)| options.split(',').any(|option| option == "favordynmods")) {
        return Check::ok(name, "cgroups have favordynmods");
    }
    if settings.nx_huge_pages.trim() == "never" {
        return Check::ok(name, "kvm.nx_huge_pages is never");
    }
    let mut remedy = match cgroup_mounts.iter().find(|(path, _)| *path == host::CGROUP_ROOT) {
        // A remount clears the options that it does not name, such as systemd's nsdelegate.
        Some((path, options)) => format!("run `mount -o remount,{options},favordynmods {path}` at each boot"),
        None => "boot with cgroup_favordynmods=true".to_owned(),
    };
    // On any other CPU, this would let a guest hang the host.
    if settings.itlb_multihit.trim() == "Not affected" {
        remedy += ", or boot with kvm.nx_huge_pages=never";
    }
    let detail = "slow: each microVM waits for the kernel as it joins its cgroup and as KVM creates it";
    Check::not_ok(Status::Warning, name, detail, &remedy)
}

fn firecracker_version(config: &Config) -> Check {
    let name = "firecracker";
    let pinned = firecracker::PINNED;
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
    let name = "runsc";
    let remedy = "install a current release with `embercell setup --only runsc`";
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

/// All that the runtimes in `config` need, the likeliest lack first.
pub fn check_host(config: &Config) -> Result<(), HostCheckError> {
    if config.tiers.uses(Runtime::Firecracker) {
        host::check_kvm()?;
        host::check_jail_mount(&config.state_dir)?;
    }
    host::check_root()?;
    host::cgroup_version()?;
    if config.tiers.uses(Runtime::Gvisor) { host::check_loop_devices() } else { Ok(()) }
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

    #[test]
    fn slow_vm_starts_are_a_warning_whose_remedy_suits_the_host() {
        let slow = StartSettings {
            kernel_release: "6.12.48+deb13-amd64\n",
            mounts: "proc /proc proc rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\n",
            nx_huge_pages: "N\n",
            itlb_multihit: "Not affected\n",
        };
        let remount = "run `mount -o remount,rw,nsdelegate,favordynmods /sys/fs/cgroup` at each boot";
        let affected = StartSettings { itlb_multihit: "KVM: Mitigation: Split huge pages\n", ..slow };
        let v1 = "tmpfs /sys/fs/cgroup tmpfs ro 0 0\ncgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\n";
        for (settings, remedy) in [
            (slow, Some(format!("{remount}, or boot with kvm.nx_huge_pages=never"))),
            (affected, Some(remount.into())),
            (StartSettings { mounts: v1, ..affected }, Some("boot with cgroup_favordynmods=true".into())),
            (StartSettings { kernel_release: "5.15.0-160-generic\n", ..slow }, None),
            (StartSettings { nx_huge_pages: "never\n", ..slow }, None),
            (StartSettings { mounts: "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n", ..slow }, None),
        ] {
            let check = vm_starts(&settings);
            assert_eq!((check.status == Status::Warning, check.remedy), (remedy.is_some(), remedy));
        }
    }
}
