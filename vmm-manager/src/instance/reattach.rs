//! What a restarted daemon needs to reattach to a running instance. It is a file in the instance's folder.
//!
//! It is written before the work is marked as running, and never synced: no instance survives a power cut.
//! The restarted daemon may be of a later release, so only add fields.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use embercell_protocol::message::ProcessId;
use embercell_runtime::machines::{self, HostAllocator, MachineRecord};
use embercell_sys::files::write_json;
use embercell_sys::threads::blocking;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::egress::Tokens;

const FILE: &str = "reattach.json";
/// Release 0.1.0 has one name for tasks, and one for long-lived sandboxes.
const RELEASED_FILES: [&str; 2] = ["custody.json", "warrant.json"];

#[derive(Clone, Serialize, Deserialize)]
pub struct ReattachRecord {
    /// Of the task or the long-lived sandbox.
    #[serde(alias = "task", alias = "sandbox")]
    pub id: Uuid,
    /// It is zero for a long-lived sandbox.
    #[serde(default)]
    pub attempt: u32,
    pub machine: MachineRecord,
    #[serde(default)]
    pub tokens: Tokens,
    pub run: Stopwatch,
}

/// Where the measurements of a run begin.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stopwatch {
    /// A task's command.
    pub process: ProcessId,
    /// On the host's monotonic clock, which one boot's processes share.
    began: Duration,
    pub cpu_before: Option<Duration>,
}

fn monotonic_now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

impl Stopwatch {
    pub fn begin(process: ProcessId, cpu_before: Option<Duration>) -> Self {
        Self { process, began: monotonic_now(), cpu_before }
    }

    pub fn elapsed(&self) -> Duration {
        monotonic_now().saturating_sub(self.began)
    }
}

impl ReattachRecord {
    /// Those of the work that is `running`, which has each id with its attempt. Every other instance is a stray.
    pub fn find_all(state_dir: &Path, running: &BTreeMap<Uuid, u32>) -> io::Result<BTreeMap<Uuid, Self>> {
        let mut found = Vec::new();
        for name in RELEASED_FILES.into_iter().chain([FILE]) {
            found.extend(HostAllocator::files_in::<Self>(state_dir, name)?);
        }
        found.retain(|record| {
            running.get(&record.id) == Some(&record.attempt) && record.machine.is_of_this_boot()
        });
        // A paused sandbox's instance may still be dying when its next one starts, so the newest must win.
        found.sort_by_key(|record| record.run.began);
        Ok(found.into_iter().map(|record| (record.id, record)).collect())
    }

    pub async fn save(self, folder: &Path) -> io::Result<()> {
        let path = folder.join(FILE);
        blocking(move || write_json(&path, &self)).await
    }
}

/// An instance that an earlier daemon left running. Dropping it destroys it, unless this daemon is leaving too.
pub struct Orphan {
    pub(super) machine: machines::Orphan,
    pub record: ReattachRecord,
}
