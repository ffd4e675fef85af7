//! A token bucket that allows bursts of one second's worth.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

const BURST: Duration = Duration::from_secs(1);

pub struct Bucket {
    per_second: f64,
    /// When the bucket will be full again, if nothing more is taken.
    full_at: Mutex<Instant>,
}

impl Bucket {
    pub fn new(per_second: u64) -> Self {
        Self { per_second: per_second.max(1) as f64, full_at: Mutex::new(Instant::now()) }
    }

    /// Takes `amount`, even if the bucket has less. In that case, returns the time until which the caller
    /// must wait.
    pub fn take(&self, amount: usize) -> Option<Instant> {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        *full_at = full_at.max(now) + Duration::from_secs_f64(amount as f64 / self.per_second);
        (*full_at > now + BURST).then(|| *full_at - BURST)
    }

    pub async fn acquire(&self, amount: usize) {
        if let Some(ready_at) = self.take(amount) {
            tokio::time::sleep_until(ready_at).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn idleness_saves_up_one_second_and_no_more() {
        let bucket = Bucket::new(10);
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!(bucket.take(10), None);
        assert_eq!(bucket.take(30), Some(Instant::now() + Duration::from_secs(3)));
    }
}
