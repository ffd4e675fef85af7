//! The workload's processes, as `/proc` shows them.

use std::fs;

use nix::unistd::Pid;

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
    pub state: State,
    pub cpu_ticks: u64,
    /// With all of a buffer that a system call has begun to fill.
    pub resident_bytes: u64,
}

impl Candidate {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The fields from the third on follow the program's name, which can hold anything.
        let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let fields: Vec<&str> = fields.split_whitespace().collect();
        // By its number in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let state = match *fields.first()? {
            "R" => State::Running,
            "T" => State::Stopped,
            _ => State::Other,
        };
        let (group, cpu_ticks) = (field(5)?.try_into().ok()?, field(14)? + field(15)?);
        Some(Self { pid, group, state, cpu_ticks, resident_bytes: field(24)? * PAGE_BYTES })
    }

    #[cfg(test)]
    pub fn example(pid: i32, resident_bytes: u64) -> Self {
        Self { pid: Pid::from_raw(pid), group: pid, state: State::Running, cpu_ticks: 0, resident_bytes }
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
