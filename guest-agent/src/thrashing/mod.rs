//! In a microVM, kills the largest process when some process hangs for want of memory to keep its own code in.
//!
//! Linux calls its out-of-memory killer only when reclaim frees nothing. A program that grows in small steps leaves
//! room for a few pages of code, which are evicted and read again without end. Only pressure stall information would
//! give an event for that, and the guest's kernel is built without it.

mod reading;

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::processes::Processes;
use reading::{MIN_CACHE_BYTES, ProcessCounters, Reading, WorkloadCounters};

const BETWEEN_READINGS: Duration = Duration::from_secs(2);
/// A program that has grown until it hangs is usually left with 100 to 250 KiB of page cache.
const HANGING_CACHE_BYTES: u64 = 400 << 10;
const HANGING_INTERVALS_BEFORE_KILL: u32 = 5;
/// With more cache a small program may be only very slow, so it gets time to finish.
const INTERVALS_BEFORE_KILL: u32 = 30;
/// A sum and not a rate, because a process with little of the CPU, or on a slow disk, thrashes slowly.
const FAULTS_BEFORE_KILL: u64 = 64;
/// The kernel samples CPU time, so it can put this much on the wrong side of user and system time.
const SAMPLING_ERROR_TICKS: u64 = 10;
/// Ten times what a fault costs under emulation.
const MAX_TICKS_PER_FAULT: u64 = 10;
/// Four times what the kernel reads around a fault.
const MAX_PAGES_PER_FAULT: u64 = 128;
/// Reclaim works in batches, so its count runs ahead of the faults' or behind it.
const EVICTION_SLACK_PAGES: u64 = 1024;

/// The time in which a process has shown no progress.
#[derive(Clone, Copy)]
struct Stall {
    /// Counts only intervals with a major fault.
    intervals: u32,
    /// How many of the latest, in a row, ended with less than [`HANGING_CACHE_BYTES`].
    hanging_intervals: u32,
    major_faults: u64,
    /// The counters at its beginning, or at the end of the last interval that counted.
    process: ProcessCounters,
    workload: WorkloadCounters,
}

impl Stall {
    fn beginning(process: ProcessCounters, workload: WorkloadCounters) -> Self {
        Self { intervals: 0, hanging_intervals: 0, major_faults: 0, process, workload }
    }

    fn advance(self, process: ProcessCounters, workload: WorkloadCounters) -> Self {
        let faults = process.major_faults.saturating_sub(self.process.major_faults);
        let has_reaped_child = process.children_faults > self.process.children_faults;
        if has_reaped_child || has_computed(self.process, process) || has_moved_data(self.workload, workload)
        {
            Self::beginning(process, workload)
        } else if faults == 0 {
            self
        } else {
            let has_hanging_cache = workload.cache_bytes < HANGING_CACHE_BYTES;
            Self {
                intervals: self.intervals + 1,
                hanging_intervals: if has_hanging_cache { self.hanging_intervals + 1 } else { 0 },
                major_faults: self.major_faults + faults,
                process,
                workload,
            }
        }
    }

    fn is_long(&self) -> bool {
        self.major_faults >= FAULTS_BEFORE_KILL
            && (self.hanging_intervals >= HANGING_INTERVALS_BEFORE_KILL
                || self.intervals >= INTERVALS_BEFORE_KILL)
    }
}

/// True if most of its CPU time went to its own code, or if it used more than its faults can have cost.
fn has_computed(before: ProcessCounters, after: ProcessCounters) -> bool {
    let faults = after.major_faults.saturating_sub(before.major_faults);
    let user = after.user_ticks.saturating_sub(before.user_ticks);
    let system = after.system_ticks.saturating_sub(before.system_ticks);
    user > system.max(SAMPLING_ERROR_TICKS) || user + system > (faults + 1) * MAX_TICKS_PER_FAULT
}

/// True if more went through the cache than faults can have brought in, as when a large file is copied.
fn has_moved_data(before: WorkloadCounters, after: WorkloadCounters) -> bool {
    let faults = after.major_faults.saturating_sub(before.major_faults);
    after.evicted_pages.saturating_sub(before.evicted_pages)
        > faults * MAX_PAGES_PER_FAULT + EVICTION_SLACK_PAGES
}

#[derive(Default)]
pub struct ThrashingGuard {
    last: Reading,
    /// A process that was asleep at the last reading has no stall.
    stalls: HashMap<Pid, Stall>,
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
            if let Some(victim) = Reading::take().ok().and_then(|now| self.victim(now)) {
                processes.blame_memory_for(victim);
                let _ = kill(victim, Signal::SIGKILL);
            }
        }
    }

    fn victim(&mut self, now: Reading) -> Option<Pid> {
        let last = std::mem::replace(&mut self.last, now);
        let earlier_stalls = std::mem::take(&mut self.stalls);
        let now = &self.last;
        // The cache takes a while to fill memory that has come free.
        let has_freed_memory = last.workload.held_bytes >= now.workload.held_bytes + MIN_CACHE_BYTES;
        if !now.workload.is_short_of_cache() || has_freed_memory {
            return None;
        }

        let mut one_hangs = false;
        for (&pid, &process) in &now.awake {
            let earlier =
                earlier_stalls.get(&pid).copied().unwrap_or(Stall::beginning(process, now.workload));
            let stall = earlier.advance(process, now.workload);
            one_hangs |= stall.is_long() && stall.intervals > earlier.intervals;
            self.stalls.insert(pid, stall);
        }
        let still_evicts = now.workload.evicted_pages > last.workload.evicted_pages;
        // A process that is exiting has lost its score, but may not have freed its memory yet.
        let has_same_largest = now.largest == last.largest;
        if one_hangs && still_evicts && has_same_largest {
            self.stalls.clear();
            return now.largest;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGEST: i32 = 5;

    /// What the one awake process did between two readings, and how the workload stood at the second.
    #[derive(Clone, Copy, Debug)]
    struct Interval {
        awake: Option<i32>,
        faults: u64,
        user: u64,
        system: u64,
        children_faults: u64,
        evicted: u64,
        cache_kib: u64,
        held_mib: u64,
        largest: i32,
    }

    /// In this and the next two, the faults and ticks are as seen under emulation. The evictions are estimates.
    const HANGING: Interval = Interval {
        awake: Some(9),
        faults: 277,
        user: 36,
        system: 147,
        children_faults: 0,
        evicted: 8000,
        cache_kib: 200,
        held_mib: 78,
        largest: LARGEST,
    };
    const HANGING_AT_NICE_19: Interval = Interval { faults: 4, user: 3, system: 1, evicted: 100, ..HANGING };
    const COMPUTING: Interval = Interval { faults: 0, user: 207, system: 1, evicted: 0, ..HANGING };
    const WAITING_FOR_CPU: Interval = Interval { user: 1, system: 0, ..COMPUTING };

    /// Counts from 1. The first reading only begins a stall.
    fn readings_with_kill(intervals: &[Interval]) -> Vec<usize> {
        let mut guard = ThrashingGuard::default();
        let mut process = ProcessCounters::default();
        let mut workload = WorkloadCounters::default();
        let mut kills = |interval: Interval| {
            process.major_faults += interval.faults;
            process.user_ticks += interval.user;
            process.system_ticks += interval.system;
            process.children_faults += interval.children_faults;
            workload.major_faults += interval.faults;
            workload.evicted_pages += interval.evicted;
            (workload.cache_bytes, workload.held_bytes) = (interval.cache_kib << 10, interval.held_mib << 20);
            let awake = interval.awake.into_iter().map(|pid| (Pid::from_raw(pid), process)).collect();
            let victim =
                guard.victim(Reading { workload, awake, largest: Some(Pid::from_raw(interval.largest)) });
            victim.inspect(|victim| assert_eq!(victim.as_raw(), interval.largest)).is_some()
        };
        (1..=intervals.len()).filter(|number| kills(intervals[number - 1])).collect()
    }

    #[track_caller]
    fn assert_spared(intervals: &[Interval]) {
        assert_eq!(readings_with_kill(&intervals.repeat(50)), [0; 0], "{intervals:?}");
    }

    #[test]
    fn a_hang_costs_the_largest_process_and_the_count_then_begins_again() {
        assert_eq!(readings_with_kill(&[HANGING; 13]), [6, 12]);
    }

    #[test]
    fn a_process_that_thrashes_with_some_cache_left_gets_a_minute() {
        let slow = Interval { cache_kib: 450, ..HANGING };
        assert_eq!(readings_with_kill(&[slow; 31]), [31]);
        assert_eq!(readings_with_kill(&[slow, HANGING].repeat(16)), [31]);
        assert_eq!(readings_with_kill(&[[slow; 10], [HANGING; 10]].concat()), [15]);
    }

    #[test]
    fn slow_thrashing_adds_up_across_intervals_without_a_fault() {
        assert_eq!(readings_with_kill(&[HANGING_AT_NICE_19, WAITING_FOR_CPU].repeat(17)), [33]);
    }

    #[test]
    fn the_faults_of_short_commands_do_not_add_up() {
        let command = |pid| [Interval { awake: Some(pid), ..HANGING }; 5];
        assert_spared([command(9), command(10)].as_flattened());
    }

    #[test]
    fn any_sign_of_progress_or_of_room_ends_a_stall() {
        for sign in [
            Interval { awake: None, ..HANGING },
            Interval { children_faults: 70, ..HANGING },
            Interval { user: 120, system: 80, ..HANGING },
            Interval { faults: 5, evicted: 150, ..HANGING },
            Interval { evicted: 100_000, ..HANGING },
            Interval { cache_kib: 2048, ..HANGING },
            Interval { held_mib: 76, ..HANGING },
            COMPUTING,
        ] {
            assert_spared(&[HANGING, HANGING, HANGING, HANGING, sign]);
        }
    }

    #[test]
    fn a_process_with_little_of_the_cpu_shows_its_progress_over_several_intervals() {
        let slowly_computing = Interval { user: 6, ..WAITING_FOR_CPU };
        assert_spared(&[HANGING_AT_NICE_19, slowly_computing, slowly_computing]);
    }

    #[test]
    fn a_kill_waits_for_a_fault_and_an_eviction_beside_the_same_largest_process() {
        let other_largest = Interval { largest: 4, ..HANGING };
        let no_eviction = Interval { evicted: 0, ..HANGING };
        let no_fault = Interval { evicted: 100, ..WAITING_FOR_CPU };
        let end =
            [other_largest, Interval { largest: 4, ..no_eviction }, Interval { largest: 4, ..no_fault }];
        assert_eq!(readings_with_kill(&[&[HANGING; 5][..], &end, &[other_largest]].concat()), [9]);
    }
}
