//! The host that a benchmark runs on.

use std::arch::x86_64::__cpuid;
use std::time::Duration;

use embercell_sys::host;
use serde::Serialize;

const LOOK_EVERY: Duration = Duration::from_millis(10);

#[derive(Serialize)]
pub struct Machine {
    pub cpu: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub kernel: String,
    /// `hardware`, `virtual` or `emulated`.
    pub kind: &'static str,
}

impl Machine {
    pub fn describe() -> Self {
        let has_hypervisor = __cpuid(1).ecx >> 31 == 1;
        let hypervisor = __cpuid(0x4000_0000).ebx.to_le_bytes();
        Self {
            cpu: host::cpu_model(),
            cpus: host::cpus(),
            memory_mib: host::memory_mib(),
            kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease")
                .unwrap_or_default()
                .trim()
                .to_owned(),
            kind: match &hypervisor {
                _ if !has_hypervisor => "hardware",
                // QEMU's name for its software CPU.
                b"TCGT" => "emulated",
                _ => "virtual",
            },
        }
    }
}

/// Waits for the kernel's deferred cleanup of sandboxes. It gives up on a host that is never quiet.
pub async fn until_quiet() {
    let is_alone = || {
        let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
        load.split(' ').nth(3).is_some_and(|threads| threads.starts_with("1/"))
    };
    let mut quiet_looks = 0;
    for _ in 0..30 {
        tokio::time::sleep(LOOK_EVERY).await;
        quiet_looks = if is_alone() { quiet_looks + 1 } else { 0 };
        if quiet_looks == 4 {
            return;
        }
    }
}
