//! The sandbox's use of memory, as its cgroup on the host counts it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use embercell_protocol::{HANDOVER_FOLDER, MEMORY_COUNTERS};

use crate::cgroup::number_after;

pub struct Counters {
    usage: File,
    stat: File,
}

#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// All that the host cannot reclaim.
    pub used: u64,
    /// The part of that which is gVisor's own.
    pub heap: u64,
}

impl Counters {
    pub fn open() -> io::Result<Self> {
        let [usage, stat] = MEMORY_COUNTERS.map(|name| File::open(Path::new(HANDOVER_FOLDER).join(name)));
        let counters = Self { usage: usage?, stat: stat? };
        counters.read().map(|_| counters)
    }

    pub fn read(&self) -> io::Result<Reading> {
        let text = |file: &File| {
            let mut bytes = vec![0; 8192];
            file.read_at(&mut bytes, 0).map(|length| String::from_utf8_lossy(&bytes[..length]).into_owned())
        };
        let usage: u64 = text(&self.usage)?.trim().parse().map_err(io::Error::other)?;
        let stat = text(&self.stat)?;
        let counter = |on_v2, on_v1| number_after(on_v2, &stat).or_else(|_| number_after(on_v1, &stat));
        // The guest's own memory is a shared file, which the cache includes.
        let reclaimable = counter("file", "cache")?.saturating_sub(number_after("shmem", &stat)?);
        Ok(Reading { used: usage.saturating_sub(reclaimable), heap: counter("anon", "rss")? })
    }
}
