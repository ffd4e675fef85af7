//! Tells background work when it would delay tasks that have only just begun.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// A command that has run for this long is not one whose caller counts milliseconds.
const HEAD_START: Duration = Duration::from_millis(250);
/// Background work is put off for no longer than this.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Rush {
    hurrying: watch::Sender<u32>,
    cpus: u32,
}

/// One task's part in the rush, until it is dropped.
pub struct Hurry(watch::Sender<u32>);

impl Rush {
    pub fn new(cpus: u32) -> Self {
        Self { hurrying: watch::Sender::new(0), cpus }
    }

    pub fn join(&self) -> Hurry {
        self.hurrying.send_modify(|count| *count += 1);
        Hurry(self.hurrying.clone())
    }

    /// For work that has been due `since`. A task keeps two CPUs busy: its sandbox's, and the daemon's.
    pub async fn until_lull(&self, since: Instant) {
        let mut hurrying = self.hurrying.subscribe();
        let _ =
            tokio::time::timeout_at(since + PATIENCE, hurrying.wait_for(|count| 2 * count < self.cpus)).await;
    }
}

impl Hurry {
    /// For once the task has its sandbox. It ends soon, or when the handle is dropped.
    pub fn fade(self) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(HEAD_START).await;
            drop(self);
        }))
    }
}

impl Drop for Hurry {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn wait(rush: &Rush) -> Duration {
        let since = Instant::now();
        rush.until_lull(since).await;
        since.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn background_work_waits_only_for_young_tasks_on_a_full_host_and_never_for_long() {
        let rush = Rush::new(4);
        let _first = rush.join();
        assert_eq!(wait(&rush).await, Duration::ZERO);
        let second = rush.join();
        assert_eq!(wait(&rush).await, PATIENCE);
        let _running = second.fade();
        assert_eq!(wait(&rush).await, HEAD_START);
        drop(rush.join().fade());
        assert_eq!(wait(&rush).await, Duration::ZERO);
    }
}
