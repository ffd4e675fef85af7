//! Watches a machine's cgroup without keeping the machine alive, and keeps deadlines that allow for a busy host.

use std::time::Duration;

use embercell_sys::cgroup::Cgroup;
use tokio::time::Instant;

/// The kernel has no event for a thread that waits for the CPU, so the cgroup is polled.
const SAMPLE_EVERY: Duration = Duration::from_millis(250);
/// A deadline stretches to at most this many times its length, so that every wait has an end.
const MAX_STRETCH: u32 = 360;

/// The default monitor has no machine, and its timers count wall time.
#[derive(Clone, Default)]
pub struct Monitor(Option<Cgroup>);

impl Monitor {
    pub(super) fn of(cgroup: &Cgroup) -> Self {
        Self(Some(cgroup.clone()))
    }

    /// A timer that leaves out the time in which the machine waits for the host's CPU or disk.
    pub fn timer(&self) -> Timer {
        Timer {
            monitor: self.clone(),
            counts_cpu_time: true,
            counted: Duration::ZERO,
            sampled_at: Instant::now(),
            cpu_time: None,
        }
    }

    /// A timer that counts only the time in which the machine is idle. A tenant's work can keep the agent from
    /// running.
    pub fn idle_timer(&self) -> Timer {
        Timer { counts_cpu_time: false, ..self.timer() }
    }

    /// Returns `None` if `limit` passes first, as counted by [`Self::timer`].
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let mut timer = self.timer();
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = timer.reach(limit) => None,
        }
    }

    /// How many of its processes the host has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        self.0.as_ref().map_or(0, Cgroup::oom_kills)
    }
}

pub struct Timer {
    monitor: Monitor,
    counts_cpu_time: bool,
    counted: Duration,
    sampled_at: Instant,
    cpu_time: Option<Duration>,
}

impl Timer {
    /// Returns once it has counted `limit` since it was made. Safe to cancel.
    pub async fn reach(&mut self, limit: Duration) {
        while self.counted < limit {
            let due = self.sampled_at + SAMPLE_EVERY;
            if Instant::now() < due {
                tokio::time::sleep_until(due).await;
            }
            self.sample();
        }
    }

    fn sample(&mut self) {
        // If the server itself was kept waiting, an answer may lie unread.
        let passed = std::mem::replace(&mut self.sampled_at, Instant::now()).elapsed().min(2 * SAMPLE_EVERY);
        let Some(cgroup) = &self.monitor.0 else { return self.counted += passed };
        let before = std::mem::replace(&mut self.cpu_time, cgroup.cpu_time());
        let used =
            self.cpu_time.zip(before).map_or(Duration::ZERO, |(now, before)| now.saturating_sub(before));
        let is_busy = used > passed / 4 || cgroup.is_frozen() || cgroup.has_active_thread();
        self.counted += match is_busy {
            true if self.counts_cpu_time => used.clamp(passed / MAX_STRETCH, passed),
            true => passed / MAX_STRETCH,
            false => passed,
        };
    }
}
