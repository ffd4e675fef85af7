//! Stops the workload while the sandbox is over its hard limit, if the agent gets too little of the CPU to kill.
//!
//! gVisor has no priorities, so beside hundreds of busy processes each system call takes a second. Stopping is for
//! that case alone, because a shell with job control may notice it.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const ALL_PROCESSES: Pid = Pid::from_raw(-1);
/// A few system calls take this long only when the agent is kept from the CPU.
const SLOW: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct EmergencyStop {
    is_stopped: bool,
}

impl EmergencyStop {
    /// `since` is when the agent began a short piece of work, which it has now done.
    pub fn stop_if_slow(&mut self, since: Instant, is_over_limit: impl FnOnce() -> bool) {
        if !self.is_stopped && since.elapsed() > SLOW && is_over_limit() {
            self.is_stopped = kill(ALL_PROCESSES, Signal::SIGSTOP).is_ok();
        }
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_stopped) {
            let _ = kill(ALL_PROCESSES, Signal::SIGCONT);
        }
    }
}
