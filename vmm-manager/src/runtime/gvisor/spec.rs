//! The OCI spec of a sandbox. Nothing in it comes from a request: it starts the agent, and the agent
//! applies the process profile.

use std::path::Path;

use embercell_protocol::{AGENT_SOCKET, HANDOVER_FOLDER};
use serde_json::{Value, json};

use super::{AGENT, BASE};
use crate::config::mib_to_bytes;
use crate::record::Size;
use crate::runtime::site::Site;

/// The agent's. They hold inside gVisor's kernel, and mean nothing to the host's.
const CAPABILITIES: [&str; 10] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_ADMIN",
    "CAP_SYS_RESOURCE",
];

pub fn render(site: &Site, size: Size) -> Value {
    let shared_memory = format!("size={}", mib_to_bytes(size.memory_mib) / 2);
    let mut namespaces = Vec::from(["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})));
    // runsc is already in the one with the sandbox's device, as the first process of its PID namespace.
    namespaces.push(json!({"type": "network", "path": "/proc/1/ns/net"}));
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": format!("{BASE}/root")},
        "process": {
            "args": [format!("{HANDOVER_FOLDER}/{AGENT}"), AGENT_SOCKET],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES},
        },
        "mounts": [
            {"destination": HANDOVER_FOLDER, "type": "bind", "source": format!("{BASE}/handover"), "options": ["rbind", "rw"]},
            {"destination": "/dev/shm", "type": "tmpfs", "source": "shm", "options": ["nosuid", "nodev", "mode=1777", shared_memory]},
        ],
        // runsc leaves a group that exists as it is, and shows the guest its CPUs and memory.
        "linux": {"cgroupsPath": Path::new("/").join(site.cgroup.name()), "namespaces": namespaces},
    })
}
