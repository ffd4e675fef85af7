//! Kills the largest processes, as Linux does, and no others for memory that is about to come free.
//!
//! A process dies only when its system call returns, and gVisor then takes its time to give the memory to the host.

use std::cmp::Reverse;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::MIB;
use super::candidates::{Candidate, candidates};
use crate::processes::Processes;

/// Once the victims are gone and this many readings in a row are no lower, no more memory is coming free.
/// What is left was shared, or is a file's.
const QUIET_READINGS: u32 = 100;

#[derive(Default)]
pub struct Victims {
    hard_limit: u64,
    pids: Vec<Pid>,
    /// What they held, less what has come free since.
    pending_bytes: u64,
    last_used: u64,
    quiet_readings: u32,
}

impl Victims {
    pub fn new(hard_limit: u64) -> Self {
        Self { hard_limit, ..Self::default() }
    }

    /// Takes a reading, and returns what will be in use once the victims' memory is free.
    pub fn deduct_from(&mut self, used: u64) -> u64 {
        let freed = std::mem::replace(&mut self.last_used, used).saturating_sub(used);
        self.pids.retain(|pid| Candidate::read(*pid).is_some_and(|victim| victim.resident_bytes > 0));
        let is_waiting = self.pending_bytes > 0 || used > self.hard_limit;
        let is_quiet = is_waiting && self.pids.is_empty() && freed < MIB;
        self.quiet_readings = if is_quiet { self.quiet_readings.saturating_add(1) } else { 0 };
        self.pending_bytes = if self.has_settled() { 0 } else { self.pending_bytes.saturating_sub(freed) };
        used.saturating_sub(self.pending_bytes)
    }

    fn has_settled(&self) -> bool {
        self.quiet_readings >= QUIET_READINGS
    }

    /// Below the hard limit, it kills one. Above it, it kills as many as make up the difference.
    pub fn kill(&mut self, used: u64, processes: &Processes) {
        let is_alive = |process: &Candidate| process.resident_bytes > 0 && !self.pids.contains(&process.pid);
        let mut alive = Vec::from_iter(candidates().filter(is_alive));
        alive.sort_by_key(|process| Reverse(process.resident_bytes));
        let held: u64 = alive.iter().map(|process| process.resident_bytes).sum();
        let mut wanted = match used.saturating_sub(self.hard_limit) {
            0 => 1,
            excess if self.has_settled() => excess,
            // The excess may have been that of processes which have exited.
            excess => excess.min(held.saturating_sub(self.hard_limit / 2)),
        };
        for Candidate { pid, resident_bytes, .. } in alive {
            if wanted == 0 {
                break;
            }
            processes.ancestor_of(pid).inspect(|process| process.ran_out_of_memory.set(true));
            let _ = kill(pid, Signal::SIGKILL);
            self.pids.push(pid);
            self.pending_bytes += resident_bytes;
            self.quiet_readings = 0;
            wanted = wanted.saturating_sub(resident_bytes);
        }
    }
}
