//! What a cgroup may use.

use std::io;

use embercell_images::error::unless_missing;
use serde::{Deserialize, Serialize};

use super::Cgroup;
use crate::host::CgroupVersion;
use crate::policy::DiskRate;

const CPU_PERIOD_MICROS: u64 = 100_000;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: u32,
    pub memory_bytes: u64,
    pub threads: u32,
}

impl Cgroup {
    pub fn create(&self, limits: &Limits) -> io::Result<()> {
        self.make()?;
        // Checked before anything runs in the group, because nothing else could end it.
        if self.version == CgroupVersion::V2 && !self.file("cgroup.kill").exists() {
            return Err(io::Error::other("this kernel cannot kill a cgroup; Linux 5.14 or later is needed"));
        }
        self.settings(limits).iter().try_for_each(|(file, value)| self.write(file, value))?;
        // Swap would put a guest's memory on the host's disk. These files are absent where there can be none.
        match self.version {
            CgroupVersion::V2 => unless_missing(self.write("memory.swap.max", 0)),
            CgroupVersion::V1 => {
                unless_missing(self.write("memory.memsw.limit_in_bytes", limits.memory_bytes))
            }
        }
        .map(drop)
    }

    pub fn raise_memory(&self, bytes: u64) -> io::Result<()> {
        self.memory_files()
            .iter()
            .rev()
            .try_for_each(|file| unless_missing(self.write(file, bytes)).map(drop))
    }

    /// This blocks while the kernel takes back what is over the limit.
    pub fn lower_memory(&self, bytes: u64) -> io::Result<()> {
        self.memory_files().iter().try_for_each(|file| unless_missing(self.write(file, bytes)).map(drop))
    }

    /// On v1 the second counts swap too, and may never be below the first.
    fn memory_files(&self) -> &'static [&'static str] {
        self.version.choose(&["memory.max"][..], &["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"])
    }

    /// The first limit that is no longer as it was set.
    pub fn altered_limit(&self, limits: &Limits) -> Option<&'static str> {
        let is_altered =
            |(file, value): &(&str, String)| self.read(file).is_none_or(|found| found.trim() != value);
        self.settings(limits).into_iter().find(is_altered).map(|(file, _)| file)
    }

    fn settings(&self, limits: &Limits) -> Vec<(&'static str, String)> {
        let quota = u64::from(limits.cpus) * CPU_PERIOD_MICROS;
        let mut settings = vec![
            (self.version.choose("memory.max", "memory.limit_in_bytes"), limits.memory_bytes.to_string()),
            ("pids.max", limits.threads.to_string()),
        ];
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

    /// A tenth of the usual share. With less, it could be kept waiting while it holds one of the kernel's locks.
    pub fn set_yielding(&self, yielding: bool) -> io::Result<()> {
        let (file, usual) = self.version.choose(("cpu.weight", 100), ("cpu.shares", 1024));
        self.write(file, if yielding { usual / 10 } else { usual })
    }

    /// On v2 only. v1 charges buffered writes to no group, so its throttle would miss nearly all of them.
    pub fn limit_disk(
        &self,
        device: u64,
        DiskRate { bytes_per_second, operations_per_second }: DiskRate,
    ) -> io::Result<()> {
        let (bytes, operations) = (bytes_per_second, operations_per_second);
        let device = format!("{}:{}", libc::major(device), libc::minor(device));
        self.write(
            "io.max",
            format!("{device} rbps={bytes} wbps={bytes} riops={operations} wiops={operations}"),
        )
    }
}
