//! Lets one of the host's sandboxes pass its memory limit at a time, and tells it when another is waiting.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, Notify};

#[derive(Default)]
pub struct BurstTurn {
    lock: Mutex<()>,
    /// Each waiter holds a clone, so one that gives up no longer counts.
    waiters: Arc<()>,
    new_waiter: Notify,
}

impl BurstTurn {
    pub async fn take(&self) -> MutexGuard<'_, ()> {
        let _waiting = Arc::clone(&self.waiters);
        self.new_waiter.notify_one();
        self.lock.lock().await
    }

    /// For the one that has the turn.
    pub async fn until_wanted(&self) {
        while Arc::strong_count(&self.waiters) == 1 {
            self.new_waiter.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_turn_is_wanted_only_while_another_waits() {
        let turn = BurstTurn::default();
        let _held = turn.take().now_or_never().unwrap();
        let mut wanted = Box::pin(turn.until_wanted());
        assert!(wanted.as_mut().now_or_never().is_none());

        let mut waiter = Box::pin(turn.take());
        assert!(waiter.as_mut().now_or_never().is_none());
        assert!(wanted.now_or_never().is_some());

        drop(waiter);
        assert!(turn.until_wanted().now_or_never().is_none());
    }
}
