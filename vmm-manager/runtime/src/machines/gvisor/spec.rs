//! The OCI spec of a sandbox. Nothing in it comes from a request: it starts the agent, and the agent
//! applies the process profile.

use std::path::Path;

use embercell_policy::config::mib_to_bytes;
use embercell_protocol::{AGENT_SOCKET, HANDOVER_FOLDER, MEMORY_COUNTERS};
use embercell_types::record::Size;
use serde_json::{Value, json};

use super::layout::{AGENT, BASE};
use crate::machines::resources::HostResources;

/// The agent's capabilities. They hold inside gVisor's kernel, and mean nothing to the host's.
const CAPABILITIES: [&str; 11] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_ADMIN",
    "CAP_SYS_PTRACE",
    "CAP_SYS_RESOURCE",
];

/// The agent starts to kill processes at the first of `memory_limits`, and goes on until the sandbox is within the
/// second.
pub fn render(resources: &HostResources, size: Size, memory_limits: [u64; 2]) -> Value {
    let shared_memory = format!("size={}", mib_to_bytes(size.memory_mib) / 2);
    let [soft_limit, hard_limit] = memory_limits.map(|bytes| bytes.to_string());
    let mut namespaces = Vec::from(["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})));
    // runsc is already in the one with the sandbox's device, as the first process of its PID namespace.
    namespaces.push(json!({"type": "network", "path": "/proc/1/ns/net"}));
    let mut mounts = vec![
        json!({"destination": HANDOVER_FOLDER, "type": "bind", "source": format!("{BASE}/handover"), "options": ["rbind", "rw"]}),
        json!({"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": ["nosuid", "nodev", "mode=1777", shared_memory]}),
    ];
    // runsc must mount these itself: it takes each cgroup mount that it starts with for a whole hierarchy.
    for (source, name) in resources.cgroup.memory_counters().into_iter().zip(MEMORY_COUNTERS) {
        let destination = format!("{HANDOVER_FOLDER}/{name}");
        mounts.push(
            json!({"destination": destination, "type": "bind", "source": source, "options": ["bind", "ro"]}),
        );
    }
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": format!("{BASE}/root")},
        "process": {
            "args": [format!("{HANDOVER_FOLDER}/{AGENT}"), AGENT_SOCKET, soft_limit, hard_limit],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES},
        },
        "mounts": mounts,
        // runsc leaves a group that exists as it is, and shows the guest its CPUs and memory.
        "linux": {"cgroupsPath": Path::new("/").join(resources.cgroup.name()), "namespaces": namespaces},
    })
}
