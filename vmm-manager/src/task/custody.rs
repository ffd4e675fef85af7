//! What a later daemon needs to take over a running task. It is a file in the sandbox's folder, and goes with that.
//!
//! It is written before the task is marked as running, and never synced: no sandbox survives a power cut.
//! The later daemon may be of a later release, so only add fields.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use embercell_protocol::message::ProcessId;
use embercell_runtime::machines::{HostAllocator, MachineRecord};
use embercell_store::Unfinished;
use embercell_sys::files::write_json;
use embercell_types::record::State;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::permits::Tokens;

const FILE: &str = "custody.json";
/// More than one daemon starts after the command.
const HELPERS_PER_DAEMON: ProcessId = 4;

#[derive(Serialize, Deserialize)]
pub struct Custody {
    pub task: Uuid,
    pub attempt: u32,
    pub machine: MachineRecord,
    pub tokens: Tokens,
    pub run: Stopwatch,
    /// How many daemons have taken it over.
    pub adoptions: ProcessId,
}

/// The command, and where its measurements begin.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stopwatch {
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

impl Custody {
    /// Those of `tasks` that may still be running. Every other sandbox in `state_dir` is a stray.
    pub fn find_all(state_dir: &Path, tasks: &[Unfinished]) -> io::Result<BTreeMap<Uuid, Self>> {
        let running = tasks.iter().map(|row| &row.task).filter(|task| task.state == State::Running);
        let attempts: BTreeMap<_, _> = running.map(|task| (task.id, task.attempt)).collect();
        let found = HostAllocator::files_in::<Self>(state_dir, FILE)?.into_iter();
        let current = found
            .filter(|one| attempts.get(&one.task) == Some(&one.attempt) && one.machine.is_of_this_boot());
        Ok(current.map(|custody| (custody.task, custody)).collect())
    }

    pub fn save(&self, folder: &Path) -> io::Result<()> {
        write_json(&folder.join(FILE), self)
    }

    /// Returns a process id that no earlier daemon has used, nor any that follow it closely.
    pub fn take_over(&mut self, folder: &Path) -> io::Result<ProcessId> {
        self.adoptions = self.adoptions.saturating_add(1);
        self.save(folder)?;
        let next = self
            .adoptions
            .checked_mul(HELPERS_PER_DAEMON)
            .and_then(|ids| ids.checked_add(self.run.process)?.checked_add(1));
        next.ok_or_else(|| io::Error::other("it has been through too many restarts"))
    }
}
