//! The workload's processes, as `/proc` shows them.

use std::fs;

use nix::unistd::Pid;

use crate::proc_stat::ProcStat;

const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    Stopped,
    Other,
}

pub struct Candidate {
    pub pid: Pid,
    pub group: i32,
    pub session: i32,
    pub state: State,
    /// Includes the whole of a buffer that a system call has begun to fill.
    pub resident_bytes: u64,
}

impl Candidate {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = ProcStat::read(format!("/proc/{pid}/stat"))?;
        let state = match stat.state()? {
            'R' => State::Running,
            'T' => State::Stopped,
            _ => State::Other,
        };
        let group = stat.field(5)?;
        let session = stat.field(6)?;
        let resident_pages: u64 = stat.field(24)?;
        Some(Self { pid, group, session, state, resident_bytes: resident_pages * PAGE_BYTES })
    }

    /// Its process group, as `kill` names it. The agent's own has no such name, because -1 means all.
    pub fn whole_group(&self) -> Option<Pid> {
        (self.group > 1).then(|| Pid::from_raw(-self.group))
    }

    #[cfg(test)]
    pub fn example(pid: i32, resident_bytes: u64) -> Self {
        Self { pid: Pid::from_raw(pid), group: pid, session: 1, state: State::Running, resident_bytes }
    }
}

pub fn pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        entry.file_name().to_str()?.parse().ok().filter(|pid| *pid > 1).map(Pid::from_raw)
    })
}

pub fn candidates() -> impl Iterator<Item = Candidate> {
    pids().filter_map(Candidate::read)
}
