//! A task's files under `state_dir`.
//!
//! ```text
//! inputs/TASK/manifest.json   variables, and where each file goes  ┐
//!             inline          the files that came in the request   │ erased when
//!             upload-N        a hard link to file N's upload       │ the task is done
//!             stdin, stdin-closed                                  ┘
//! tasks/TASK/ATTEMPT/stdout, stderr, artifacts/N
//! uploads/UPLOAD
//! ```
//!
//! Inputs stay out of the database, which would keep copies of a deleted row in its log and free pages.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use embercell_policy::{Content, InputFile, Inputs, SharedInput};
use embercell_sys::error::IoContext;
use embercell_sys::files::{make_private_folder, names_in, read_json, remove_folder, sync};
use embercell_sys::threads::blocking_if_exists;
use embercell_types::digest;
use embercell_types::record::{Channel, Task, Upload};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, Take};
use uuid::Uuid;

use crate::output_log::OutputLog;
use crate::receipt::Hashed;

pub const MANIFEST: &str = "manifest.json";
pub const STDIN: &str = "stdin";

#[derive(Debug, Clone)]
pub struct Folders {
    pub inputs: PathBuf,
    pub uploads: PathBuf,
    pub results: PathBuf,
    /// The long-lived sandboxes' and the snapshots'.
    pub sandboxes: PathBuf,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    pub env: BTreeMap<String, String>,
    pub files: Vec<InputFile>,
    sources: Vec<Source>,
}

/// A range of a file in the task's input folder.
#[derive(Serialize, Deserialize)]
struct Source {
    name: String,
    offset: u64,
    size: u64,
    sha256: String,
}

impl Manifest {
    /// The hash of each of `files`.
    pub fn hashes(&self) -> impl Iterator<Item = Hashed> {
        self.sources.iter().map(|source| Hashed { sha256: source.sha256.clone(), size_bytes: source.size })
    }
}

impl Folders {
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        let [inputs, uploads, results, sandboxes] =
            ["inputs", "uploads", "tasks", "long-lived"].map(|name| state_dir.join(name));
        [&inputs, &uploads, &results, &sandboxes]
            .into_iter()
            .try_for_each(|folder| make_private_folder(folder))?;
        Ok(Self { inputs, uploads, results, sandboxes })
    }

    pub fn upload(&self, id: impl ToString) -> PathBuf {
        self.uploads.join(id.to_string())
    }

    pub fn inputs_of(&self, task: Uuid) -> PathBuf {
        self.inputs.join(task.to_string())
    }

    pub fn results_of(&self, task: Uuid) -> PathBuf {
        self.results.join(task.to_string())
    }

    pub fn attempt_of(&self, task: &Task) -> PathBuf {
        self.results_of(task.id).join(task.attempt.to_string())
    }

    pub fn output_of(&self, task: Uuid, attempt: u32, channel: Channel) -> OutputLog {
        OutputLog(self.results_of(task).join(attempt.to_string()).join(channel.to_string()))
    }

    pub fn artifacts_of(&self, task: &Task) -> PathBuf {
        self.attempt_of(task).join("artifacts")
    }

    /// Writes and syncs the inputs, except the `uploads` that they name. Returns all the files that the folder needs.
    pub fn save_inputs(
        &self,
        task: Uuid,
        inputs: Inputs,
        uploads: &[Upload],
        stdin_open: bool,
    ) -> io::Result<Vec<SharedInput>> {
        let (folder, mut all) = (self.inputs_of(task), Vec::new());
        make_private_folder(&folder)?;
        let mut place = |name: &str, content| {
            let (name, path) = (name.to_owned(), folder.join(name));
            let upload = match content {
                Content::Inline(bytes) => {
                    fs::write(&path, bytes).at("write", &path).and_then(|()| sync(&path)).map(|()| None)?
                }
                Content::Upload { id, .. } => Some(id),
            };
            all.push(SharedInput { name, upload });
            io::Result::Ok(())
        };
        let (mut manifest, mut inline) = (Manifest { env: inputs.env, ..Manifest::default() }, Vec::new());
        for (index, (file, content)) in inputs.files.into_iter().enumerate() {
            manifest.files.push(file);
            manifest.sources.push(match content {
                Content::Inline(bytes) => {
                    let source = Source {
                        name: "inline".into(),
                        offset: inline.len() as u64,
                        size: bytes.len() as u64,
                        sha256: digest::of_bytes(&bytes),
                    };
                    inline.extend(bytes);
                    source
                }
                content @ Content::Upload { id, .. } => {
                    let upload = uploads.iter().find(|one| one.id == id).ok_or(io::ErrorKind::NotFound)?;
                    let name = format!("upload-{index}");
                    place(&name, content)?;
                    Source { name, offset: 0, size: upload.size_bytes, sha256: upload.sha256.clone() }
                }
            });
        }
        if manifest.sources.iter().any(|source| source.name == "inline") {
            place("inline", Content::Inline(inline))?;
        }
        if !manifest.env.is_empty() || !manifest.files.is_empty() {
            place(MANIFEST, Content::Inline(serde_json::to_vec(&manifest)?))?;
        }
        if inputs.stdin.is_some() || stdin_open {
            place(STDIN, inputs.stdin.unwrap_or(Content::Inline(Vec::new())))?;
        }
        Ok(all)
    }

    /// With a link of its own, a task keeps an upload that expires or is deleted. On return all is on disk.
    pub fn link_uploads(&self, task: Uuid, inputs: &[SharedInput]) -> io::Result<()> {
        let folder = self.inputs_of(task);
        make_private_folder(&folder)?;
        for SharedInput { name, upload } in inputs {
            if let Some((upload, path)) =
                upload.zip(Some(folder.join(name))).filter(|(_, path)| !path.exists())
            {
                fs::hard_link(self.upload(upload), &path).at("link", &path)?;
            }
        }
        sync(&folder).and_then(|()| sync(&self.inputs))
    }

    pub async fn load_inputs(&self, task: Uuid) -> io::Result<Manifest> {
        blocking_if_exists(self.inputs_of(task).join(MANIFEST), read_json).await
    }

    /// The content of the manifest's file at `index`, and its size.
    pub fn open_input(
        &self,
        task: Uuid,
        manifest: &Manifest,
        index: usize,
    ) -> io::Result<(Take<tokio::fs::File>, u64)> {
        let Source { name, offset, size, .. } =
            manifest.sources.get(index).ok_or(io::ErrorKind::InvalidData)?;
        let path = self.inputs_of(task).join(name);
        let mut file = File::open(&path).at("open", &path)?;
        file.seek(SeekFrom::Start(*offset))?;
        Ok((tokio::fs::File::from_std(file).take(*size), *size))
    }

    /// Makes all that an attempt stored survive a power cut.
    pub fn sync_results(&self, task: &Task) -> io::Result<()> {
        let (attempt, artifacts) = (self.attempt_of(task), self.artifacts_of(task));
        for folder in [&artifacts, &attempt] {
            names_in(folder)?.iter().try_for_each(|name| sync(&folder.join(name)))?;
        }
        [&attempt, &self.results_of(task.id), &self.results].into_iter().try_for_each(|folder| sync(folder))
    }
}

/// Removes the entries of `folder` that a crash left with no row in the database.
pub fn remove_orphans(folder: &Path, has_row: impl Fn(&str) -> bool) -> io::Result<()> {
    for path in names_in(folder)?.iter().filter(|name| !has_row(name)).map(|name| folder.join(name)) {
        match path.is_dir() {
            true => remove_folder(&path)?,
            false => fs::remove_file(&path).at("remove", &path)?,
        }
    }
    Ok(())
}

/// Removes a folder. A failure is only logged, because the next start removes what is left.
pub async fn erase(folder: PathBuf) {
    if let Err(error) = blocking_if_exists(folder, remove_folder).await {
        tracing::error!(%error, "cannot erase files");
    }
}
