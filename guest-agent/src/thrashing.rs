//! In a microVM, kills a process when the workload has too little memory left to keep its own code in.
//!
//! Linux calls its out-of-memory killer only when reclaim frees nothing. A program that grows in small steps leaves
//! room for a few pages of code, which are evicted and read again without end. Only pressure stall information would
//! give an event for that, and the guest's kernel is built without it.

use std::fs;
use std::io;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cgroup::{self, number_after};
use crate::processes::Processes;

const BETWEEN_READINGS: Duration = Duration::from_secs(2);
const INTERVALS_BEFORE_KILL: u32 = 3;
const PAGE_BYTES: u64 = 4096;
/// A page cache of this size holds the busy code of any ordinary program.
const AMPLE_CACHE_BYTES: u64 = 32 << 20;
/// A program that only streams a large file with `read` has fewer in an interval.
const MIN_MAJOR_FAULTS: u64 = 20;

#[derive(Clone, Copy, Default)]
struct Reading {
    /// Without shared memory, which cannot be evicted.
    cache_bytes: u64,
    /// The sum of all that was evicted and read again.
    reread_bytes: u64,
    major_faults: u64,
}

impl Reading {
    fn take() -> io::Result<Self> {
        let stat = cgroup::read_of_workload("memory.stat")?;
        Ok(Self {
            cache_bytes: number_after("active_file", &stat)? + number_after("inactive_file", &stat)?,
            reread_bytes: number_after("workingset_refault_file", &stat)? * PAGE_BYTES,
            major_faults: number_after("pgmajfault", &stat)?,
        })
    }

    fn shows_thrashing_since(&self, earlier: &Self, memory_bytes: u64) -> bool {
        self.cache_bytes < AMPLE_CACHE_BYTES.min(memory_bytes / 32)
            && self.reread_bytes > earlier.reread_bytes + 2 * self.cache_bytes
            && self.major_faults >= earlier.major_faults + MIN_MAJOR_FAULTS
    }
}

pub struct ThrashingGuard {
    /// The workload's limit.
    memory_bytes: u64,
}

impl ThrashingGuard {
    pub fn open() -> io::Result<Self> {
        let memory_bytes =
            cgroup::read_of_workload("memory.max")?.trim().parse().map_err(io::Error::other)?;
        Reading::take().map(|_| Self { memory_bytes })
    }

    /// Never returns.
    pub async fn keep(self, processes: &Processes) {
        let (mut earlier, mut intervals) = (Reading::default(), 0);
        loop {
            processes.reaper.until_any_child().await;
            tokio::time::sleep(BETWEEN_READINGS).await;
            let now = Reading::take().unwrap_or(earlier);
            intervals =
                if now.shows_thrashing_since(&earlier, self.memory_bytes) { intervals + 1 } else { 0 };
            earlier = now;
            if intervals == INTERVALS_BEFORE_KILL {
                kill_largest(processes);
                intervals = 0;
            }
        }
    }
}

/// It is the one that the kernel would choose. The score is coarse, and of equals the newest goes.
fn kill_largest(processes: &Processes) {
    let with_score = |pid: Pid| {
        let score: u32 = fs::read_to_string(format!("/proc/{pid}/oom_score")).ok()?.trim().parse().ok()?;
        Some((score, pid))
    };
    if let Some((_, victim)) = cgroup::workload_members().filter_map(with_score).max() {
        processes.blame_memory_for(victim);
        let _ = kill(victim, Signal::SIGKILL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn thrashes(memory_mib: u64, cache_mib: u64, reread_mib: u64, major_faults: u64) -> bool {
        let now = Reading { cache_bytes: cache_mib << 20, reread_bytes: reread_mib << 20, major_faults };
        now.shows_thrashing_since(&Reading::default(), memory_mib << 20)
    }

    #[test]
    fn only_a_small_cache_that_page_faults_keep_reading_again_is_thrashing() {
        assert!(thrashes(512, 10, 100, 500));
        assert!(!thrashes(512, 20, 100, 500), "a mapped file that is larger than the cache");
        assert!(!thrashes(8192, 40, 100, 500), "the same in a large guest");
        assert!(!thrashes(512, 10, 15, 500), "a program that has just started");
        assert!(!thrashes(512, 10, 100, 0), "a file that is streamed again and again");
    }
}
