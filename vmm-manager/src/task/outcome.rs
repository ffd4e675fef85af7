//! A result that a fleet's node has yet to store. It lies among the task's inputs, and goes with them.
//!
//! The database or the bucket may be away until the daemon stops. The next may be of a later release, so only add fields.

use std::io;

use embercell_sys::files::make_private_folder;
use embercell_types::receipt::Envelope;
use embercell_types::record::Task;
use serde::{Deserialize, Serialize};

use super::folders::Folders;

const FILE: &str = "outcome.json";

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub task: Task,
    pub receipt: Option<Envelope>,
}

impl Outcome {
    /// It is not synced. One that a power cut has damaged is not found, and its task counts as interrupted.
    pub fn save(&self, folders: &Folders) -> io::Result<()> {
        let folder = folders.inputs_of(self.task.id);
        make_private_folder(&folder)?;
        std::fs::write(folder.join(FILE), serde_json::to_vec(self)?)
    }

    /// Of the attempt that the store has as unfinished.
    pub fn find(folders: &Folders, stored: &Task) -> Option<Self> {
        let bytes = std::fs::read(folders.inputs_of(stored.id).join(FILE)).ok()?;
        serde_json::from_slice(&bytes).ok().filter(|found: &Self| found.task.attempt == stored.attempt)
    }
}
