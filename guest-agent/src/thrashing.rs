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
/// With more page cache than this a program still gets on, however slowly. One that hangs has about 200 KiB.
const MIN_CACHE_BYTES: u64 = 2 << 20;
/// A sum and not a rate, because a process with little of the CPU, or on a slow disk, thrashes slowly.
const PAGES_BEFORE_KILL: u64 = 2048;
const INTERVALS_BEFORE_KILL: u32 = 3;
const CONFIRMATION_TIME: Duration = Duration::from_millis(250);
/// Slow thrashing does not evict a page in each such time.
const CONFIRMATION_TRIES: u32 = 8;

#[derive(Clone, Copy, Default)]
struct Reading {
    /// Without shared memory, which cannot be evicted.
    cache_bytes: u64,
    evicted_pages: u64,
    /// Those that were read again after their eviction.
    refaulted_pages: u64,
}

impl Reading {
    fn take() -> io::Result<Self> {
        let stat = cgroup::workload_memory_stat()?;
        Ok(Self {
            cache_bytes: number_after("active_file", &stat)? + number_after("inactive_file", &stat)?,
            evicted_pages: number_after("pgsteal", &stat)?,
            refaulted_pages: number_after("workingset_refault_file", &stat)?,
        })
    }
}

#[derive(Default)]
pub struct ThrashingGuard {
    last: Reading,
    /// How much has thrashed, and in how many intervals, since the cache was last large enough.
    pages: u64,
    intervals: u32,
}

impl ThrashingGuard {
    /// Fails if the kernel lacks a counter.
    pub fn open() -> io::Result<Self> {
        Ok(Self { last: Reading::take()?, ..Self::default() })
    }

    /// Never returns.
    pub async fn keep(mut self, processes: &Processes) {
        loop {
            processes.reaper.until_any_child().await;
            tokio::time::sleep(BETWEEN_READINGS).await;
            if Reading::take().is_ok_and(|now| self.calls_for_kill(now))
                && let Some(victim) = confirmed_victim().await
            {
                processes.blame_memory_for(victim);
                let _ = kill(victim, Signal::SIGKILL);
            }
        }
    }

    fn calls_for_kill(&mut self, now: Reading) -> bool {
        let last = std::mem::replace(&mut self.last, now);
        let evicted = now.evicted_pages.saturating_sub(last.evicted_pages);
        let pages = evicted.min(now.refaulted_pages.saturating_sub(last.refaulted_pages));
        self.pages += pages;
        self.intervals += u32::from(pages > 0);
        let has_cache = now.cache_bytes >= MIN_CACHE_BYTES;
        let is_due = !has_cache && self.pages >= PAGES_BEFORE_KILL && self.intervals >= INTERVALS_BEFORE_KILL;
        if has_cache || is_due {
            (self.pages, self.intervals) = (0, 0);
        }
        is_due
    }
}

/// The counts are of the past, and the process that caused them may have died since.
async fn confirmed_victim() -> Option<Pid> {
    let look = || Some((largest_process()?, Reading::take().ok()?));
    for _ in 0..CONFIRMATION_TRIES {
        let before = look()?;
        tokio::time::sleep(CONFIRMATION_TIME).await;
        if is_confirmed(before, look()?) {
            return Some(before.0);
        }
    }
    None
}

/// Each has the largest process, and a reading.
fn is_confirmed(before: (Pid, Reading), after: (Pid, Reading)) -> bool {
    let ((largest_before, before), (largest_after, after)) = (before, after);
    largest_before == largest_after
        && after.evicted_pages > before.evicted_pages
        && after.cache_bytes < MIN_CACHE_BYTES
}

/// It is the one that the kernel would choose. The score is coarse, and of equals the newest goes.
fn largest_process() -> Option<Pid> {
    let with_score = |pid: Pid| {
        let score: u32 = fs::read_to_string(format!("/proc/{pid}/oom_score")).ok()?.trim().parse().ok()?;
        Some((score, pid))
    };
    cgroup::workload_members().filter_map(with_score).max().map(|(_, pid)| pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_needs_further_evictions_beside_the_same_largest_process() {
        let look = |pid, evicted_pages| (Pid::from_raw(pid), Reading { evicted_pages, ..Reading::default() });
        assert!(is_confirmed(look(9, 100), look(9, 132)));
        assert!(!is_confirmed(look(9, 100), look(5, 132)));
        assert!(!is_confirmed(look(5, 132), look(5, 132)));
        // Reading a large file evicts too, once the cache has filled the memory that came free.
        let with_cache = Reading { cache_bytes: MIN_CACHE_BYTES, ..look(5, 132).1 };
        assert!(!is_confirmed(look(5, 100), (Pid::from_raw(5), with_cache)));
    }

    /// Each interval has the cache in KiB, and the pages that were evicted and read again. Counts from 1.
    fn intervals_with_kill(intervals: &[(u64, u64, u64)]) -> Vec<usize> {
        let mut guard = ThrashingGuard::default();
        let mut kills = |(cache_kib, evicted, refaulted): (u64, u64, u64)| {
            guard.calls_for_kill(Reading {
                cache_bytes: cache_kib << 10,
                evicted_pages: guard.last.evicted_pages + evicted,
                refaulted_pages: guard.last.refaulted_pages + refaulted,
            })
        };
        (1..=intervals.len()).filter(|number| kills(intervals[number - 1])).collect()
    }

    #[test]
    fn fast_thrashing_kills_in_every_third_interval() {
        assert_eq!(intervals_with_kill(&[(200, 40_000, 40_000); 7]), [3, 6]);
    }

    #[test]
    fn slow_thrashing_adds_up_across_quiet_intervals() {
        assert_eq!(intervals_with_kill(&[(200, 128, 128), (200, 0, 0)].repeat(16)), [31]);
    }

    #[test]
    fn nothing_is_killed_unless_a_small_cache_keeps_being_evicted_and_read_again() {
        let (fast, with_cache) = ((200, 40_000, 40_000), (4096, 40_000, 40_000));
        for intervals in [[with_cache; 3], [fast, fast, with_cache], [(200, 0, 9000); 3], [(200, 9000, 0); 3]]
        {
            assert!(intervals_with_kill(&intervals.repeat(3)).is_empty(), "{intervals:?}");
        }
    }
}
