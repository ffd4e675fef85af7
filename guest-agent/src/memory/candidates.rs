//! The workload's processes, as `/proc` shows them.

use std::fs;

use nix::unistd::Pid;

const PAGE_BYTES: u64 = 4096;

pub struct Candidate {
    pub pid: Pid,
    /// With all of a buffer that a system call has begun to fill.
    pub resident_bytes: u64,
    pub is_running: bool,
}

impl Candidate {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The fields from the third on follow the program's name, which can hold anything.
        let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let mut fields = fields.split_whitespace();
        let is_running = fields.next()? == "R";
        let resident_pages: u64 = fields.nth(20)?.parse().ok()?;
        Some(Self { pid, is_running, resident_bytes: resident_pages * PAGE_BYTES })
    }
}

pub fn candidates() -> impl Iterator<Item = Candidate> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok().filter(|pid| *pid > 1)?;
        Candidate::read(Pid::from_raw(pid))
    })
}
