//! Keeps track of the processes that the workload itself has stopped.
//!
//! An emergency stop has no time to look first, and afterwards gVisor shows no difference. Only a process's parent
//! gets an event when it stops. So the agent looks beforehand, a little at each reading of the memory.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::candidates::{Candidate, State, pids};

const BETWEEN_LISTINGS: Duration = Duration::from_secs(1);
const LONGEST_UPDATE: Duration = Duration::from_millis(3);

#[derive(Default)]
pub struct Suspended {
    /// The CPU time that each had used. One that has used more has been resumed since.
    cpu_ticks: BTreeMap<Pid, u64>,
    /// What is left of the last listing.
    unread: Vec<Pid>,
    listed_at: Option<Instant>,
}

impl Suspended {
    /// Only for while the agent has nothing stopped.
    pub fn update(&mut self) {
        if self.unread.is_empty() && self.listed_at.is_none_or(|time| time.elapsed() > BETWEEN_LISTINGS) {
            (self.unread, self.listed_at) = (pids().collect(), Some(Instant::now()));
            self.cpu_ticks.retain(|pid, _| self.unread.contains(pid));
        }
        let began = Instant::now();
        while began.elapsed() < LONGEST_UPDATE
            && let Some(pid) = self.unread.pop()
        {
            match Candidate::read(pid).filter(|process| process.state == State::Stopped) {
                Some(process) => self.cpu_ticks.insert(pid, process.cpu_ticks),
                None => self.cpu_ticks.remove(&pid),
            };
        }
    }

    pub fn contains(&self, process: &Candidate) -> bool {
        self.cpu_ticks.get(&process.pid) == Some(&process.cpu_ticks)
    }
}
