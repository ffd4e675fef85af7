//! Waits on a runtime's or the gateway's processes, and says why they died.

use std::io;
use std::time::Duration;

use embercell_types::record::{Start, Versions};

use super::console::Console;
use super::monitor::{Monitor, Timer};
use super::resources::HostResources;
use crate::network::Network;

pub(super) struct Processes {
    pub resources: HostResources,
    pub console: Console,
    pub start_timeout: Duration,
}

impl Processes {
    pub fn monitor(&self) -> Monitor {
        Monitor::of(&self.resources.cgroup)
    }

    pub async fn within_deadline<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.within_deadline_on(self.monitor().timer(), work).await
    }

    pub async fn within_deadline_on<T>(
        &self,
        mut timer: Timer,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        tokio::select! {
                    biased;
                    outcome = work => outcome,
                    error = self.death() => Err(error),
                    () = timer.reach(self.start_timeout) => {
                        let seconds = self.start_timeout.as_secs();
        let lines = self.console.last_lines();
                        let message = format!("no answer within {seconds} s (start_timeout_seconds); the console said: {lines}");
                        Err(io::Error::new(io::ErrorKind::TimedOut, message))
                    }
                }
    }

    pub async fn until_printed(&self, line: &str) -> io::Result<()> {
        let ready = async {
            match self.console.until_printed(line).await {
                true => Ok(()),
                false => Err(self.death().await),
            }
        };
        self.within_deadline(ready).await
    }

    pub async fn until_reset(&self) {
        if !self.console.until_printed(embercell_protocol::RESET_SIGN).await {
            std::future::pending().await
        }
    }

    /// Waits for the processes to die, and explains it.
    pub async fn death(&self) -> io::Error {
        if let Err(error) = self.resources.cgroup.until_empty().await {
            return error;
        }
        self.console.until_closed().await;
        io::Error::other(match self.resources.ran_out_of_memory() {
            true => "its process ran out of memory on the host".to_owned(),
            false => format!("its process exited; the console said: {}", self.console.last_lines()),
        })
    }
}

/// What each runtime returns from a start.
pub(super) struct Started<Backend> {
    pub backend: Backend,
    pub processes: Processes,
    pub network: Network,
    pub start: Start,
    pub versions: Versions,
}
