//! Deadlines for work whose size is not known beforehand.

use std::time::Duration;

use super::client::{AgentClient, CALL_TIMEOUT};
use super::fault::Fault;
use crate::machines::Timer;

const SLOWEST_BYTES_PER_SECOND: f64 = 256.0 * 1024.0;

/// A deadline that each byte moved extends a little, so that a trickle cannot hold a sandbox for ever.
pub struct TransferDeadline {
    timer: Timer,
    allowed: Duration,
}

impl TransferDeadline {
    pub fn start(client: &AgentClient) -> Self {
        Self { timer: client.monitor().timer(), allowed: CALL_TIMEOUT }
    }

    pub fn credit(&mut self, bytes: usize) {
        self.allowed += Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND);
    }

    pub async fn step<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Fault> {
        tokio::select! {
            // The timer first, because a flood of empty records is always ready.
            biased;
            () = self.timer.reach(self.allowed) => Err(Fault::Agent("a file transfer was too slow".into())),
            outcome = work => Ok(outcome),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_trickle_runs_out_of_time_and_a_steady_flow_does_not() {
        for (bytes_per_second, finishes) in [(1000, false), (300_000, true)] {
            let mut deadline = TransferDeadline::start(&AgentClient::default());
            let mut in_time = true;
            for _ in 0..600 {
                in_time &= deadline.step(tokio::time::sleep(Duration::from_secs(1))).await.is_ok();
                deadline.credit(bytes_per_second);
            }
            assert_eq!(in_time, finishes);
        }
    }
}
