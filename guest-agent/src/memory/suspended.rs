//! Keeps track of the processes that the workload itself has stopped.
//!
//! An emergency stop has no time to look at every process, and afterwards gVisor shows no difference. Only a process's
//! parent gets an event when it stops. So the agent looks beforehand, a little at each reading of the memory.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::candidates::{Stat, State, pids};

const BETWEEN_LISTINGS: Duration = Duration::from_secs(1);
const LONGEST_UPDATE: Duration = Duration::from_millis(3);
const LONGEST_CONFIRMATION: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Suspended {
    /// Open, so that confirming one takes a single system call.
    stats: BTreeMap<Pid, Stat>,
    /// What is left of the last listing.
    unread: Vec<Pid>,
    listed_at: Option<Instant>,
}

fn is_stopped(stat: &Stat) -> bool {
    stat.read().is_some_and(|process| process.state == State::Stopped)
}

impl Suspended {
    /// Only for while the agent has nothing stopped.
    pub fn update(&mut self) {
        if self.unread.is_empty() && self.listed_at.is_none_or(|time| time.elapsed() > BETWEEN_LISTINGS) {
            (self.unread, self.listed_at) = (pids().collect(), Some(Instant::now()));
            self.stats.retain(|pid, _| self.unread.contains(pid));
        }
        let began = Instant::now();
        while began.elapsed() < LONGEST_UPDATE
            && let Some(pid) = self.unread.pop()
        {
            match Stat::open(pid).filter(is_stopped) {
                Some(stat) => self.stats.insert(pid, stat),
                None => self.stats.remove(&pid),
            };
        }
    }

    /// Those that are still stopped. It leaves out what it has no time for, since one left stopped by mistake would hang.
    pub fn confirmed(&self) -> BTreeSet<Pid> {
        let began = Instant::now();
        let in_time = self.stats.iter().take_while(|_| began.elapsed() < LONGEST_CONFIRMATION);
        in_time.filter(|(_, stat)| is_stopped(stat)).map(|(pid, _)| *pid).collect()
    }

    /// For once the agent has stopped the others, which would look suspended at a second stop. It closes files, which
    /// there is no time for before.
    pub fn keep_only(&mut self, confirmed: &BTreeSet<Pid>) {
        self.stats.retain(|pid, _| confirmed.contains(pid));
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.stats.contains_key(&pid)
    }
}
