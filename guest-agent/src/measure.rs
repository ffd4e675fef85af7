//! What the guest's kernel says of its own memory and disk.

use std::io;

use embercell_protocol::message::Measures;

use crate::cgroup::number_after;

pub fn now() -> io::Result<Measures> {
    let memory = std::fs::read_to_string("/proc/meminfo")?;
    let disk = rustix::fs::statvfs("/")?;
    let bytes = |key| number_after(key, &memory).map(|kib| kib << 10);
    Ok(Measures {
        memory_total_bytes: bytes("MemTotal:")?,
        memory_available_bytes: bytes("MemAvailable:")?,
        memory_cached_bytes: bytes("Cached:")?,
        disk_used_bytes: disk.f_blocks.saturating_sub(disk.f_bfree).saturating_mul(disk.f_frsize),
    })
}
