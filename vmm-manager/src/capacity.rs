//! What this host offers to tasks and sandboxes.

use embercell_policy::config::Capacity;
use embercell_policy::resources::Resources;
use embercell_sys::host;

/// Tasks mostly wait, so by default each host CPU serves this many guest CPUs.
const CPU_OVERCOMMIT: u32 = 4;

pub fn host_capacity(capacity: &Capacity) -> Resources {
    Resources {
        tasks: u64::MAX,
        cpus: capacity.cpus.unwrap_or_else(|| host::cpus() * CPU_OVERCOMMIT).into(),
        memory_mib: capacity.memory_mib.unwrap_or_else(|| host::memory_mib() / 4 * 3).into(),
        disk_mib: capacity.disk_mib.map_or(u64::MAX, u64::from),
    }
}
