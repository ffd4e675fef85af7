//! Under gVisor, kills a process before the sandbox reaches its memory limit on the host.
//!
//! gVisor has no OOM killer, and the host's would kill gVisor itself, with all of the sandbox's files. The agent
//! shares the workload's CPU time, so a busy host slows both alike. This is no boundary: the host's limit is.

mod candidates;
mod files;
mod stop;
mod suspended;
mod victims;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use embercell_protocol::{HANDOVER_FOLDER, MEMORY_COUNTERS};

use self::candidates::candidates;
use self::files::FileGuard;
use self::stop::EmergencyStop;
use self::victims::Victims;
use crate::cgroup::number_after;
use crate::processes::Processes;
use crate::reaper::has_children;

const MIB: u64 = 1 << 20;
/// After a kill, the use must grow by this much before the next, because files keep their memory.
const STEP_BYTES: u64 = 24 * MIB;
/// More than one CPU can fill in a millisecond. The use has no event, so it is read often enough for this rate.
const FILL_BYTES_PER_MILLISECOND: u64 = 3 * MIB / 2;
const SHORTEST_INTERVAL_MILLISECONDS: u64 = 5;

pub struct MemoryGuard {
    usage: File,
    stat: File,
    soft_limit: u64,
    hard_limit: u64,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    /// All that the host cannot reclaim.
    used: u64,
    /// The part of that which is gVisor's own.
    heap: u64,
}

impl MemoryGuard {
    /// For before the handover folder is unmounted.
    pub fn open() -> Result<Self> {
        let [usage, stat] = MEMORY_COUNTERS.map(|name| File::open(Path::new(HANDOVER_FOLDER).join(name)));
        let limit = |position| std::env::args().nth(position)?.parse().ok();
        let (soft_limit, hard_limit) = limit(2).zip(limit(3)).context("the limits are missing")?;
        let guard = Self { usage: usage?, stat: stat?, soft_limit, hard_limit };
        Ok(guard.read().map(|_| guard)?)
    }

    /// No kill interrupts one system call that fills a buffer, so no buffer may be larger than this.
    pub fn largest_allocation(&self) -> u64 {
        self.soft_limit
    }

    fn read(&self) -> io::Result<Reading> {
        let text = |file: &File| {
            let mut bytes = vec![0; 8192];
            file.read_at(&mut bytes, 0).map(|length| String::from_utf8_lossy(&bytes[..length]).into_owned())
        };
        let usage: u64 = text(&self.usage)?.trim().parse().map_err(io::Error::other)?;
        let stat = text(&self.stat)?;
        let counter = |on_v2, on_v1| number_after(on_v2, &stat).or_else(|_| number_after(on_v1, &stat));
        // The guest's own memory is a shared file, which the cache includes.
        let reclaimable = counter("file", "cache")?.saturating_sub(number_after("shmem", &stat)?);
        Ok(Reading { used: usage.saturating_sub(reclaimable), heap: counter("anon", "rss")? })
    }

    fn threshold_above(&self, used: u64) -> u64 {
        let step = STEP_BYTES.min(self.hard_limit.saturating_sub(used) / 2);
        (used + step).clamp(self.soft_limit, self.hard_limit)
    }

    /// Never returns.
    pub async fn keep(&self, processes: &Processes) {
        let cpus = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
        let (mut threshold, mut now, mut files) = (self.soft_limit, Reading::default(), FileGuard::default());
        let mut victims = Victims::new(self.soft_limit, self.hard_limit);
        let mut stop = EmergencyStop::new(processes);
        loop {
            if !has_children() {
                // Otherwise the next command would wait for the release, and the release for that command.
                stop.release();
                processes.reaper.until_any_child().await;
            }
            let margin = self.hard_limit.saturating_sub(threshold) / 3;
            let milliseconds =
                (threshold + margin).saturating_sub(now.used) / (cpus * FILL_BYTES_PER_MILLISECOND);
            let due =
                Instant::now() + Duration::from_millis(milliseconds.max(SHORTEST_INTERVAL_MILLISECONDS));
            tokio::time::sleep_until(due.into()).await;

            now = self.read().unwrap_or(now);
            match now.used > self.hard_limit {
                true => stop.stop_if_slow(due, || true),
                false => stop.release(),
            }
            victims.take_reading(now.used, threshold);
            if victims.deduct_from(now.used) > threshold {
                let is_over_limit = || self.read().is_ok_and(|now| now.used > self.hard_limit);
                let all = candidates().inspect(|_| stop.stop_if_slow(due, is_over_limit)).collect();
                // The listing takes time. And the counters are not read at one moment, so one reading can be too high.
                now = self.read().unwrap_or(now);
                let used = victims.deduct_from(now.used);
                if used > threshold && victims.kill(used, all, processes) {
                    threshold = self.threshold_above(now.used);
                }
            }
            threshold = threshold.min(self.threshold_above(now.used));
            // Go collects garbage when its heap has doubled, so files must leave room for as much again.
            files.check(now.heap, self.hard_limit / 2 - 2 * STEP_BYTES, processes).await;
        }
    }
}
