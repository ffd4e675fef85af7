//! How far the daemon has come in stopping, and the work that it waits for before it exits.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::error::Error;

#[derive(Clone)]
pub struct Shutdown {
    /// Only a fleet's node can lose a lease. It implies `stopping`.
    pub lease_lost: CancellationToken,
    /// It implies `draining`.
    pub stopping: CancellationToken,
    /// No work is accepted, and none leaves the queue.
    pub draining: CancellationToken,
    pub workers: TaskTracker,
    is_leaving: Arc<AtomicBool>,
}

impl Default for Shutdown {
    fn default() -> Self {
        let lease_lost = CancellationToken::new();
        let stopping = lease_lost.child_token();
        Self {
            draining: stopping.child_token(),
            stopping,
            lease_lost,
            workers: TaskTracker::new(),
            is_leaving: Arc::default(),
        }
    }
}

impl Shutdown {
    pub fn check_accepting(&self) -> Result<(), Error> {
        if self.draining.is_cancelled() { Err(Error::ShuttingDown) } else { Ok(()) }
    }

    /// From now on, running instances are left for the next daemon to reattach to.
    pub fn begin_leaving(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Relaxed)
    }

    /// Runs `work` on a task of its own, so that a caller who hangs up cannot leave it half done.
    pub async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        self.workers.spawn(work.in_current_span()).await.map_err(io::Error::from)?
    }
}
