//! The `stat` file of a process or a thread in `/proc`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

/// Holds the fields from the third on.
pub struct ProcStat(String);

impl ProcStat {
    pub fn read(path: impl AsRef<Path>) -> Option<Self> {
        let mut line = [0; 1024];
        let length = File::open(path).ok()?.read(&mut line).ok()?;
        // They follow the program's name, which can hold anything.
        let fields = line[..length].rsplit(|byte| *byte == b')').next()?;
        Some(Self(str::from_utf8(fields).ok()?.to_owned()))
    }

    /// By its number in proc_pid_stat(5).
    pub fn field<T: FromStr>(&self, number: usize) -> Option<T> {
        self.0.split_whitespace().nth(number - 3)?.parse().ok()
    }

    pub fn state(&self) -> Option<char> {
        self.field(3)
    }
}
