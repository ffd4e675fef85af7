//! Tells background work when it would delay tasks that have only just begun.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

pub struct RefillThrottle {
    starting: watch::Sender<u32>,
    cpus: u32,
    /// How long a new task holds back background work. After that, its caller is not counting milliseconds.
    head_start: Duration,
}

/// Counts one task as starting, until it is dropped.
pub struct ThrottleGuard {
    starting: watch::Sender<u32>,
    head_start: Duration,
}

impl RefillThrottle {
    /// Delays scale with the start timeout, which is the operator's measure of the host's speed.
    pub fn new(cpus: u32, start_timeout: Duration) -> Self {
        Self { starting: watch::Sender::new(0), cpus, head_start: start_timeout / 40 }
    }

    pub fn join(&self) -> ThrottleGuard {
        self.starting.send_modify(|count| *count += 1);
        ThrottleGuard { starting: self.starting.clone(), head_start: self.head_start }
    }

    /// Waits until few tasks are starting, or until one head start after `since`, when the work became due. A task
    /// keeps two CPUs busy: its sandbox's, and the daemon's.
    pub async fn until_lull(&self, since: Instant) {
        let mut starting = self.starting.subscribe();
        let _ = tokio::time::timeout_at(
            since + self.head_start,
            starting.wait_for(|count| 2 * count < self.cpus),
        )
        .await;
    }
}

impl ThrottleGuard {
    /// Call it once the task has its sandbox. The guard ends after one head start, or when the handle is dropped.
    pub fn end_after_head_start(self) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(self.head_start).await;
            drop(self);
        }))
    }
}

impl Drop for ThrottleGuard {
    fn drop(&mut self) {
        self.starting.send_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn wait(throttle: &RefillThrottle) -> Duration {
        let since = Instant::now();
        throttle.until_lull(since).await;
        since.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn background_work_waits_only_for_young_tasks_on_a_full_host_and_never_for_long() {
        let throttle = RefillThrottle::new(4, Duration::from_secs(10));
        let _first = throttle.join();
        assert_eq!(wait(&throttle).await, Duration::ZERO);
        let second = throttle.join();
        assert_eq!(wait(&throttle).await, Duration::from_millis(250));
        let _running = second.end_after_head_start();
        tokio::task::yield_now().await;
        tokio::time::advance(Duration::from_millis(200)).await;
        assert_eq!(wait(&throttle).await, Duration::from_millis(50));
        drop(throttle.join().end_after_head_start());
        assert_eq!(wait(&throttle).await, Duration::ZERO);
    }
}
