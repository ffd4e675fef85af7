//! The kernel's counters that show thrashing.

use std::collections::HashMap;
use std::fs;
use std::io;

use nix::unistd::Pid;

use crate::cgroup::{self, number_after};
use crate::proc_stat::ProcStat;

/// While the workload has this much page cache, nothing is killed for thrashing.
pub const MIN_CACHE_BYTES: u64 = 2 << 20;

/// The counters of all the workload's processes together.
#[derive(Clone, Copy, Default)]
pub struct WorkloadCounters {
    /// Without shared memory.
    pub cache_bytes: u64,
    /// Anonymous and shared memory, which cannot be evicted.
    pub held_bytes: u64,
    pub evicted_pages: u64,
    pub major_faults: u64,
}

impl WorkloadCounters {
    fn read() -> io::Result<Self> {
        let stat = cgroup::workload_memory_stat()?;
        Ok(Self {
            cache_bytes: number_after("active_file", &stat)? + number_after("inactive_file", &stat)?,
            held_bytes: number_after("anon", &stat)? + number_after("shmem", &stat)?,
            evicted_pages: number_after("pgsteal", &stat)?,
            major_faults: number_after("pgmajfault", &stat)?,
        })
    }

    /// A new workload has a small cache too, but has evicted nothing.
    pub fn is_short_of_cache(&self) -> bool {
        self.cache_bytes < MIN_CACHE_BYTES && self.evicted_pages > 0
    }
}

/// The counters of all of a process's threads together. A tick is 10 ms of CPU time.
#[derive(Clone, Copy, Default)]
pub struct ProcessCounters {
    pub major_faults: u64,
    pub user_ticks: u64,
    pub system_ticks: u64,
    /// The minor faults of the children that it has reaped. Every child has some.
    pub children_faults: u64,
}

impl ProcessCounters {
    fn read(pid: Pid) -> Option<Self> {
        let stat = ProcStat::read(format!("/proc/{pid}/stat"))?;
        Some(Self {
            major_faults: stat.field(12)?,
            user_ticks: stat.field(14)?,
            system_ticks: stat.field(15)?,
            children_faults: stat.field(11)?,
        })
    }
}

#[derive(Default)]
pub struct Reading {
    pub workload: WorkloadCounters,
    /// The processes that run or wait for the disk.
    pub awake: HashMap<Pid, ProcessCounters>,
    /// The process that the kernel would kill.
    pub largest: Option<Pid>,
}

impl Reading {
    /// Lists no process unless the workload is short of cache.
    pub fn take() -> io::Result<Self> {
        let workload = WorkloadCounters::read()?;
        if !workload.is_short_of_cache() {
            return Ok(Self { workload, ..Self::default() });
        }
        let members: Vec<Pid> = cgroup::workload_members().collect();
        let awake = members.iter().copied().filter(|pid| is_awake(*pid));
        let awake = awake.filter_map(|pid| Some((pid, ProcessCounters::read(pid)?))).collect();
        // The score is coarse, so the newest process loses a tie.
        let largest = members.into_iter().max_by_key(|pid| (oom_score(*pid), *pid));
        // Read again, so that they show the memory of a process that has died during the listing.
        Ok(Self { workload: WorkloadCounters::read()?, awake, largest })
    }
}

fn is_awake(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut states = threads.filter_map(|thread| ProcStat::read(thread.path().join("stat"))?.state());
    states.any(|state| matches!(state, 'R' | 'D'))
}

fn oom_score(pid: Pid) -> Option<u32> {
    fs::read_to_string(format!("/proc/{pid}/oom_score")).ok()?.trim().parse().ok()
}
