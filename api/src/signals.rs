//! The signals that ask a command to stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// The exit code that a shell shows for SIGTERM.
pub const TERMINATED: u8 = 128 + 15;

pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
    hang_up: Signal,
    /// Whether SIGHUP was ignored at start, as it is under `nohup`.
    ignores_hang_up: bool,
}

impl StopSignals {
    /// Installs the handlers. From here on the signals do not end the process, and none is missed.
    pub fn catch() -> io::Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        Ok(Self {
            ignores_hang_up: ignored.is_some_and(|signals| signals & 1 != 0),
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Waits for a signal, and returns the exit code that a shell would show for it.
    pub async fn next(&mut self) -> u8 {
        tokio::select! {
            _ = self.hang_up.recv(), if !self.ignores_hang_up => 128 + 1,
            code = Self::either(&mut self.interrupt, &mut self.terminate) => code,
        }
    }

    /// Like `next`, but ignores SIGHUP, because a daemon outlives its terminal.
    pub async fn next_but_hang_up(&mut self) -> u8 {
        Self::either(&mut self.interrupt, &mut self.terminate).await
    }

    async fn either(interrupt: &mut Signal, terminate: &mut Signal) -> u8 {
        tokio::select! {
            _ = interrupt.recv() => 128 + 2,
            _ = terminate.recv() => TERMINATED,
        }
    }
}
