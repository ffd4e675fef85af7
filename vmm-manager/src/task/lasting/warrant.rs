//! What a later daemon needs to take over a running sandbox. It is to a sandbox what custody is to a task.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use embercell_policy::sandbox::SandboxSpec;
use embercell_runtime::machines::{HostAllocator, MachineRecord};
use embercell_sys::files::write_json;
use embercell_types::sandbox::{SandboxRecord, SandboxState};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::task::custody::Stopwatch;

const FILE: &str = "warrant.json";

/// The later daemon may be of a later release, so only add fields.
#[derive(Serialize, Deserialize)]
pub struct Warrant {
    pub sandbox: Uuid,
    pub machine: MachineRecord,
    pub run: Stopwatch,
}

impl Warrant {
    pub fn find_all(
        state_dir: &Path,
        unfinished: &[(SandboxRecord, SandboxSpec)],
    ) -> io::Result<BTreeMap<Uuid, Self>> {
        let running = unfinished.iter().filter(|(record, _)| record.state == SandboxState::Running);
        let ids: BTreeSet<_> = running.map(|(record, _)| record.id).collect();
        let mut found = HostAllocator::files_in::<Self>(state_dir, FILE)?;
        found.retain(|one| ids.contains(&one.sandbox) && one.machine.is_of_this_boot());
        // A paused sandbox's machine may still be dying when its next one starts.
        found.sort_by_key(|one| std::cmp::Reverse(one.run.elapsed()));
        Ok(found.into_iter().map(|warrant| (warrant.sandbox, warrant)).collect())
    }

    /// `folder` is the machine's.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        write_json(&folder.join(FILE), self)
    }
}
