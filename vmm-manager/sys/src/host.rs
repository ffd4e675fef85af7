//! Facts about the host, and quick checks of it. A failed check proves the host unfit, but only booting a
//! microVM proves it fit.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};
use sha2::{Digest, Sha256};

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CgroupVersion {
    V1,
    V2,
}

impl CgroupVersion {
    pub fn choose<T>(self, on_v2: T, on_v1: T) -> T {
        if self == Self::V2 { on_v2 } else { on_v1 }
    }

    /// The controllers that sandboxes need.
    pub fn controllers(self) -> &'static [&'static str] {
        self.choose(&["pids", "cpu", "io", "memory"], &["pids", "cpu", "cpuacct", "freezer", "memory"])
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}. To fix this, {remedy}.")]
pub struct HostCheckError {
    pub cause: String,
    pub remedy: &'static str,
}

fn unfit<T>(cause: impl Into<String>, remedy: &'static str) -> Result<T, HostCheckError> {
    Err(HostCheckError { cause: cause.into(), remedy })
}

pub const KVM_REMEDY: &str = "use a bare-metal host with VT-x or AMD-V turned on in its firmware, or a VM with \
    nested virtualization; or accept a weaker boundary with `embercell setup --untrusted-runtime gvisor`";

pub fn check_kvm() -> Result<(), HostCheckError> {
    check_cpu(&cpu_info())?;
    check_root()?;
    check_kvm_device()
}

pub fn check_loop_devices() -> Result<(), HostCheckError> {
    match Path::new("/dev/loop-control").exists() {
        true => Ok(()),
        false => {
            unfit("gVisor's disks need loop devices, and /dev/loop-control is missing", "run `modprobe loop`")
        }
    }
}

pub fn check_root() -> Result<(), HostCheckError> {
    match nix::unistd::geteuid().is_root() {
        true => Ok(()),
        false => unfit("Only root can build a jail", "run this command with sudo"),
    }
}

fn cpu_info() -> String {
    fs::read_to_string("/proc/cpuinfo").unwrap_or_default()
}

/// The value of a `name : value` line, as the files under /proc have them.
pub fn proc_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

/// A `name: N kB` line, in MiB.
pub fn proc_field_mib(text: &str, name: &str) -> Option<u64> {
    Some(proc_field_bytes(text, name)?.div_ceil(1 << 20))
}

fn proc_field_bytes(text: &str, name: &str) -> Option<u64> {
    Some(proc_field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn mapped_bytes(pid: u32, kinds: &[&str]) -> u64 {
    let sums = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    kinds.iter().filter_map(|kind| proc_field_bytes(&sums, kind)).sum()
}

pub fn private_bytes(pid: u32) -> u64 {
    mapped_bytes(pid, &["Private_Clean", "Private_Dirty"])
}

pub fn resident_bytes(pid: u32) -> u64 {
    mapped_bytes(pid, &["Rss"])
}

pub fn cpu_model() -> String {
    proc_field(&cpu_info(), "model name").unwrap_or("unknown").to_owned()
}

fn check_cpu(cpu_info: &str) -> Result<(), HostCheckError> {
    match proc_field(cpu_info, "flags")
        .unwrap_or_default()
        .split(' ')
        .any(|flag| matches!(flag, "vmx" | "svm"))
    {
        true => Ok(()),
        false => unfit("KVM is not usable: the CPU shows neither the vmx nor the svm flag", KVM_REMEDY),
    }
}

#[allow(unsafe_code)]
fn check_kvm_device() -> Result<(), HostCheckError> {
    nix::ioctl_write_int_bad!(api_version, nix::request_code_none!(0xAE, 0));
    let ask = || -> io::Result<i32> {
        let device = File::options().read(true).write(true).open("/dev/kvm")?;
        // SAFETY: KVM_GET_API_VERSION takes a zero and touches no memory.
        Ok(unsafe { api_version(device.as_raw_fd(), 0) }?)
    };
    let remedy = "load the module (`modprobe kvm_intel` or `modprobe kvm_amd`), and in a container pass /dev/kvm in; \
        or accept a weaker boundary with `embercell setup --untrusted-runtime gvisor`";
    ask().map(drop).or_else(|error| unfit(format!("KVM is not usable: /dev/kvm: {error}"), remedy))
}

pub fn cgroup_version() -> Result<CgroupVersion, HostCheckError> {
    let root = Path::new(CGROUP_ROOT);
    let is_v2 = statfs(root).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC);
    let version = if is_v2 { CgroupVersion::V2 } else { CgroupVersion::V1 };
    let listed = fs::read_to_string(root.join("cgroup.controllers")).unwrap_or_default();
    let is_there = |name: &str| {
        version.choose(
            listed.split_whitespace().any(|found| found == name),
            root.join(name).join("tasks").exists(),
        )
    };
    match version.controllers().iter().find(|name| !is_there(name)) {
        Some(missing) => unfit(
            format!("{CGROUP_ROOT} has no {missing} controller"),
            "boot with systemd.unified_cgroup_hierarchy=1, and without cgroup_disable",
        ),
        None => Ok(version),
    }
}

/// The jailer makes device nodes and copies Firecracker under `state_dir`.
pub fn check_jail_mount(state_dir: &Path) -> Result<(), HostCheckError> {
    let mount = state_dir.ancestors().find_map(|folder| statvfs(folder).ok());
    match mount.is_some_and(|mount| mount.flags().intersects(FsFlags::ST_NODEV | FsFlags::ST_NOEXEC)) {
        true => unfit(
            format!("{} is on a nodev or noexec mount", state_dir.display()),
            "choose another state_dir",
        ),
        false => Ok(()),
    }
}

fn memory_info_mib(name: &str) -> u32 {
    let amount = proc_field_mib(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), name);
    amount.and_then(|amount| amount.try_into().ok()).unwrap_or(0)
}

pub fn memory_mib() -> u32 {
    memory_info_mib("MemTotal")
}

pub fn available_memory_mib() -> u32 {
    memory_info_mib("MemAvailable")
}

/// The free space that sandboxes' disks may take. The rest is for the database, output and snapshots.
pub fn disk_for_sandboxes_mib(state_dir: &Path) -> u64 {
    free_disk_mib(state_dir).saturating_sub(512)
}

pub fn free_disk_mib(folder: &Path) -> u64 {
    statvfs(folder).map_or(0, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()) >> 20)
}

pub fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// A hash of the CPU and the kernel. A snapshot may not load on a host with a different fingerprint.
pub fn fingerprint() -> String {
    let info = cpu_info();
    let cpu = ["vendor_id", "cpu family", "model", "stepping", "microcode", "flags"]
        .map(|name| proc_field(&info, name));
    let kernel = fs::read_to_string("/proc/version").unwrap_or_default();
    hex::encode(Sha256::digest(format!("{cpu:?} {kernel}")))
}

/// The properties of a CPU that a running guest relies on.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Cpu {
    pub model: String,
    pub flags: Vec<String>,
}

impl Cpu {
    pub fn of_this_host() -> Self {
        let info = cpu_info();
        let [vendor, family, model, flags] = ["vendor_id", "cpu family", "model", "flags"]
            .map(|name| proc_field(&info, name).unwrap_or_default());
        let flags = flags.split_whitespace().map(String::from).collect();
        Self { model: format!("{vendor} family {family} model {model}"), flags }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_must_show_a_virtualization_flag() {
        assert!(check_cpu("processor\t: 0\nflags\t\t: fpu svm sse\n").is_ok());
        assert!(check_cpu("flags\t\t: fpu vmx\nvmx flags\t: ept\n").is_ok());
        assert!(check_cpu("flags\t\t: fpu svm_lock hypervisor\n").is_err());
        assert!(check_cpu("").is_err());
    }
}
