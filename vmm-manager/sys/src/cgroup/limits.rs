//! What a cgroup may use.

use std::io;

use serde::{Deserialize, Serialize};

use super::Cgroup;
use crate::host::CgroupVersion;

const CPU_PERIOD_MICROS: u64 = 100_000;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    /// If set, the group stalls at its memory limit and nothing is killed. The server may then raise the
    /// limit by this much.
    #[serde(default)]
    pub burst_bytes: Option<u64>,
    pub threads: u32,
}

impl Cgroup {
    pub fn create(&self, limits: &Limits) -> io::Result<()> {
        self.make()?;
        // Checked before anything runs in the group, because without `cgroup.kill` nothing could end its
        // processes.
        if self.version == CgroupVersion::V2 && !self.file("cgroup.kill").exists() {
            return Err(io::Error::other("this kernel cannot kill a cgroup; Linux 5.14 or later is needed"));
        }
        self.settings(limits).iter().try_for_each(|(file, value)| self.write(file, value))?;
        self.prepare_memory(limits)
    }

    /// Returns the names of the limit files whose values no longer match `limits`.
    pub fn altered_limits(&self, limits: &Limits) -> Vec<&'static str> {
        let is_altered =
            |(file, value): &(&str, String)| self.read(file).is_none_or(|found| found.trim() != value);
        self.settings(limits).into_iter().filter(is_altered).map(|(file, _)| file).collect()
    }

    fn settings(&self, limits: &Limits) -> Vec<(&'static str, String)> {
        let quota = u64::from(limits.cpus) * CPU_PERIOD_MICROS;
        let memory = self.memory_settings(limits).into_iter().map(|(file, bytes)| (file, bytes.to_string()));
        let mut settings = Vec::from_iter(memory.chain([("pids.max", limits.threads.to_string())]));
        settings.extend(match self.version {
            CgroupVersion::V2 => vec![("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"))],
            CgroupVersion::V1 => {
                vec![
                    ("cpu.cfs_period_us", CPU_PERIOD_MICROS.to_string()),
                    ("cpu.cfs_quota_us", quota.to_string()),
                ]
            }
        });
        settings
    }

    /// Lowers the group's CPU weight to a tenth of the default, or restores it. With less, the group could be
    /// kept waiting while it holds one of the kernel's locks.
    pub fn set_yielding(&self, yielding: bool) -> io::Result<()> {
        let (file, usual) = self.version.choose(("cpu.weight", 100), ("cpu.shares", 1024));
        self.write(file, if yielding { usual / 10 } else { usual })
    }

    /// Limits disk bytes and operations per second. This needs cgroup v2: v1 charges buffered writes to no
    /// group, so its throttle would miss nearly all of them.
    pub fn limit_disk(&self, device: u64, bytes: u64, operations: u64) -> io::Result<()> {
        let device = format!("{}:{}", libc::major(device), libc::minor(device));
        self.write(
            "io.max",
            format!("{device} rbps={bytes} wbps={bytes} riops={operations} wiops={operations}"),
        )
    }
}
