//! Lets one of the host's sandboxes pass its memory limit at a time, and tells it when another is waiting.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, Notify};

#[derive(Default)]
pub struct BurstLock {
    lock: Mutex<()>,
    /// Each waiter holds a clone, so one that gives up no longer counts.
    waiters: Arc<()>,
    new_waiter: Notify,
}

impl BurstLock {
    pub async fn take(&self) -> MutexGuard<'_, ()> {
        let _waiting = Arc::clone(&self.waiters);
        self.new_waiter.notify_one();
        self.lock.lock().await
    }

    /// Resolves once another sandbox waits for the lock. Only its holder calls this.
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
    fn the_lock_is_wanted_only_while_another_waits() {
        let lock = BurstLock::default();
        let _held = lock.take().now_or_never().unwrap();
        let mut wanted = Box::pin(lock.until_wanted());
        assert!(wanted.as_mut().now_or_never().is_none());

        let mut waiter = Box::pin(lock.take());
        assert!(waiter.as_mut().now_or_never().is_none());
        assert!(wanted.now_or_never().is_some());

        drop(waiter);
        assert!(lock.until_wanted().now_or_never().is_none());
    }
}
