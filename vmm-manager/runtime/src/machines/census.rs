//! What a daemon's sandboxes take of the host, seen from outside the daemon.

use std::io;
use std::path::Path;
use std::time::Duration;

use embercell_sys::cgroup::Cgroup;
use embercell_sys::host;

use super::{gateway, resources};

pub struct Footprint {
    /// What its processes share with no other.
    pub private_bytes: u64,
    /// All that its cgroup is charged for, the kernel's tables and the page cache included.
    pub charged_bytes: u64,
    pub cpu_time: Duration,
}

pub fn footprints(state_dir: &Path) -> io::Result<Vec<Footprint>> {
    let all = Cgroup::of_instance(
        host::cgroup_version().map_err(io::Error::other)?,
        &resources::instance(state_dir)?,
    );
    let groups =
        all.children()?.into_iter().filter(|id| !id.starts_with(gateway::PREFIX)).map(|id| all.child(&id));
    let measure = |group: Cgroup| Footprint {
        private_bytes: group.members().into_iter().map(host::private_bytes).sum(),
        charged_bytes: group.memory_bytes().unwrap_or(0),
        cpu_time: group.cpu_time().unwrap_or_default(),
    };
    Ok(groups.map(measure).collect())
}
