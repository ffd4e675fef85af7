//! The audit entries of commands, from their start until the next commit.
//!
//! A commit for each command would take longer than most commands do. So each entry waits in a file, which outlasts
//! a killed server.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use embercell_store::Store;
use embercell_store::audit::{Event, Selection};
use embercell_sys::error::IoContext;
use embercell_sys::files::make_private_folder;
use embercell_sys::threads::lock;
use uuid::Uuid;

use crate::error::Error;

pub struct PendingAudit {
    folder: PathBuf,
    /// By command id, which is their order in time.
    events: Mutex<BTreeMap<Uuid, Event>>,
    committing: tokio::sync::Mutex<()>,
}

impl PendingAudit {
    /// It takes over what an earlier server left and had not committed.
    pub async fn open(records: &Path, store: &Store) -> Result<Self, Error> {
        let folder = records.join("pending-audit");
        make_private_folder(&folder)?;
        let files =
            fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>).at("read", &folder)?;
        let selection = Selection {
            node: Some(store.node().into()),
            action: Some("sandbox.command_started".into()),
            ..Selection::default()
        };
        let committed = store.audit().entries(&selection, None, files.len() as u32).await?;
        let mut events = BTreeMap::new();
        for file in files {
            let name = file.file_name().to_string_lossy().into_owned();
            let is_committed = committed.iter().any(|(_, entry)| entry["details"]["command"] == name);
            // A server that was killed as it wrote the file had not started the command.
            match (name.parse(), serde_json::from_slice(&fs::read(file.path())?)) {
                (Ok(id), Ok(event)) if !is_committed => _ = events.insert(id, event),
                _ => fs::remove_file(file.path()).at("remove", &file.path())?,
            }
        }
        Ok(Self { folder, events: Mutex::new(events), committing: Default::default() })
    }

    pub fn count(&self) -> usize {
        lock(&self.events).len()
    }

    /// Stores `event` before it calls `start`, which also says whether it started the command `id`. Blocks.
    pub fn around<T>(
        &self,
        id: Uuid,
        event: Event,
        start: impl FnOnce() -> Result<(T, bool), Error>,
    ) -> Result<T, Error> {
        let path = self.folder.join(id.to_string());
        fs::write(&path, serde_json::to_vec(&event).map_err(io::Error::from)?).at("write", &path)?;
        let outcome = start();
        match outcome {
            Ok((_, true)) => _ = lock(&self.events).insert(id, event),
            _ => _ = fs::remove_file(path),
        }
        outcome.map(|(started, _)| started)
    }

    /// What cannot be committed is kept for the next call.
    pub async fn commit(&self, store: &Store) -> Result<(), Error> {
        let _alone = self.committing.lock().await;
        let events = lock(&self.events).clone();
        if events.is_empty() {
            return Ok(());
        }
        store.audit().add_all(events.values().cloned().collect()).await?;
        lock(&self.events).retain(|id, _| !events.contains_key(id));
        let files = Vec::from_iter(events.keys().map(|id| self.folder.join(id.to_string())));
        let _ = tokio::task::spawn_blocking(|| files.into_iter().for_each(|file| _ = fs::remove_file(file)))
            .await;
        Ok(())
    }
}
