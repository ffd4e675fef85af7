//! Runs each background loop on a task of its own, and notices when one dies.
//!
//! A dead loop is not started again, since its state may be broken. The daemon is then not ready until it is restarted.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::MissedTickBehavior;

use crate::error::Error;
use crate::shutdown::Shutdown;

pub struct Supervisor {
    shutdown: Shutdown,
    first_dead: Arc<OnceLock<&'static str>>,
}

impl Supervisor {
    pub fn new(shutdown: Shutdown) -> Self {
        Self { shutdown, first_dead: Arc::default() }
    }

    pub fn check(&self) -> Result<(), Error> {
        self.first_dead
            .get()
            .map_or(Ok(()), |name| Err(Error::NotReady(format!("the background loop for {name} has died"))))
    }

    /// For a loop that never returns. It is dropped when the daemon stops.
    pub fn spawn<T, Loop: Future<Output: Send> + Send + 'static>(
        &self,
        name: &'static str,
        state: T,
        run: impl FnOnce(T) -> Loop,
    ) {
        self.watch(
            name,
            self.shutdown.stopping.clone().run_until_cancelled_owned(Box::pin(run(state))).map(drop),
        );
    }

    /// Runs `step` now, and then once in each `period`. A stop waits for the step that is under way.
    pub fn every<T: Clone + Send + 'static, Step: Future<Output = Result<(), Error>> + Send>(
        &self,
        period: Duration,
        name: &'static str,
        state: T,
        step: impl Fn(T) -> Step + Send + 'static,
    ) {
        let stopping = self.shutdown.stopping.clone();
        self.watch(name, async move {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            while stopping.run_until_cancelled(ticks.tick()).await.is_some() {
                match step(state.clone()).await {
                    // The renewal of the lease logs an outage.
                    Ok(()) | Err(Error::Outage(_)) => {}
                    Err(error) => tracing::error!(%error, job = name, "housekeeping failed"),
                }
            }
        });
    }

    fn watch(&self, name: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        let work = tokio::spawn(work);
        let stopping = self.shutdown.stopping.clone();
        let first_dead = Arc::clone(&self.first_dead);
        self.shutdown.workers.spawn(async move {
            if work.await.is_err() || !stopping.is_cancelled() {
                tracing::error!(job = name, "a background loop has died; restart the server");
                first_dead.get_or_init(|| name);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    const PERIOD: Duration = Duration::from_secs(1);

    fn count_steps(supervisor: &Supervisor) -> Arc<AtomicU32> {
        let steps = Arc::new(AtomicU32::new(0));
        supervisor.every(PERIOD, "counting", steps.clone(), |steps| async move {
            steps.fetch_add(1, SeqCst);
            Err(Error::DiskFull)
        });
        steps
    }

    #[tokio::test(start_paused = true)]
    async fn a_loop_that_panics_or_returns_makes_the_daemon_unready_and_the_others_go_on() {
        for panics in [true, false] {
            let supervisor = Supervisor::new(Shutdown::default());
            let steps = count_steps(&supervisor);
            supervisor.spawn("dying", panics, |panics| async move {
                tokio::time::sleep(2 * PERIOD).await;
                assert!(!panics);
            });
            tokio::time::sleep(PERIOD).await;
            supervisor.check().unwrap();
            tokio::time::sleep(3 * PERIOD + PERIOD / 2).await;
            assert!(supervisor.check().unwrap_err().to_string().contains("dying has died"));
            assert_eq!(steps.load(SeqCst), 5);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stop_ends_every_loop_and_none_counts_as_dead() {
        let shutdown = Shutdown::default();
        let supervisor = Supervisor::new(shutdown.clone());
        count_steps(&supervisor);
        supervisor.spawn("endless", (), |()| std::future::pending::<()>());
        tokio::time::sleep(PERIOD).await;
        shutdown.stopping.cancel();
        shutdown.workers.close();
        shutdown.workers.wait().await;
        supervisor.check().unwrap();
    }
}
