//! Waits out the bucket. A node that cannot reach it takes no work meanwhile.

use std::sync::atomic::Ordering::Relaxed;

use super::joining::MARK;
use super::{Fleet, LOOK_EVERY};
use crate::task::{Error, Service};

impl Service {
    pub(in crate::task) fn is_bucket_down(&self) -> bool {
        self.fleet.as_ref().is_some_and(|fleet| fleet.is_bucket_down.load(Relaxed))
    }

    /// Passes on the outcome of a step that needs the bucket.
    pub(in crate::task) fn note_outage<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        if let (Some(fleet), Err(error @ Error::Outage(_))) = (&self.fleet, &outcome)
            && !fleet.is_bucket_down.swap(true, Relaxed)
        {
            tracing::warn!(%error, "this node takes no work until the bucket answers");
        }
        outcome
    }

    /// The caller bounds it by the task's end, or the service's.
    pub(in crate::task) async fn despite_outages<Step: Future<Output = Result<(), Error>>>(
        &self,
        mut step: impl FnMut() -> Step,
    ) -> Result<(), Error> {
        loop {
            match self.note_outage(step().await) {
                Err(Error::Outage(_)) => tokio::time::sleep(LOOK_EVERY).await,
                outcome => return outcome,
            }
        }
    }

    /// A stop gives `step` a moment more, and then leaves it to the next daemon: the lease runs on meanwhile.
    pub(in crate::task) async fn unless_leaving<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        let mode = async {
            self.stopping.cancelled().await;
            let is_for_good = !self.allocator.is_leaving() && self.check_lease().is_ok();
            tokio::time::sleep(if is_for_good { self.config().fleet.lease() } else { LOOK_EVERY }).await;
        };
        tokio::select! {
            biased;
            outcome = step => Some(outcome),
            () = mode => None,
        }
    }

    pub(super) async fn keep_asking_the_bucket(&self, fleet: &Fleet) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if self.is_bucket_down() && fleet.bucket.range(MARK, 0..1).await.is_ok() {
                fleet.is_bucket_down.store(false, Relaxed);
                tracing::info!("the bucket answers again");
            }
        }
    }
}
