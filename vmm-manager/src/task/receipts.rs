//! Signs a receipt as a task ends, while its inputs are still there.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use embercell_policy::{Caller, InputFile};
use embercell_sys::error::Doing;
use embercell_sys::threads::{blocking, blocking_if_there};
use embercell_types::digest::Hasher;
use embercell_types::receipt::Envelope;
use embercell_types::record::{Channel, Page, Task};
use serde_json::json;
use uuid::Uuid;

use super::live::Live;
use super::{Error, Service};
use crate::receipt::{Evidence, Hashed, PublicKey, Statement};

/// Of the first `size_bytes`, which are all that anyone is ever given.
async fn hash(path: &Path, size_bytes: u64) -> io::Result<Hashed> {
    let (path, mut hasher) = (path.to_owned(), Hasher::default());
    if size_bytes == 0 {
        return Ok(Hashed { sha256: hasher.finish(), size_bytes });
    }
    blocking(move || {
        let (mut file, mut buffer) =
            (File::open(&path).at("open", &path)?.take(size_bytes), vec![0; 64 << 10]);
        while let length @ 1.. = file.read(&mut buffer).at("read", &path)? {
            hasher.update(&buffer[..length]);
        }
        Ok(Hashed { sha256: hasher.finish(), size_bytes: size_bytes - file.limit() })
    })
    .await
}

impl Service {
    pub(super) async fn sign_receipt(&self, live: &Live, task: &Task) -> io::Result<Envelope> {
        let (id, folders, attempt) = (task.id, self.folders.clone(), self.folders.attempt_of(task));
        let inputs = blocking_if_there(folders.inputs_of(id), move |_| folders.load_inputs(id)).await?;
        let describe = |(file, Hashed { sha256, size_bytes }): (&InputFile, Hashed)| match file {
            InputFile::Plain { path, mode } => {
                json!({"path": path, "mode": format!("{mode:04o}"), "sha256": sha256, "size_bytes": size_bytes})
            }
            InputFile::Tar { folder } => {
                json!({"path": folder, "unpack": "tar", "sha256": sha256, "size_bytes": size_bytes})
            }
        };
        let output = async |channel: Channel| {
            hash(&attempt.join(channel.to_string()), task.output(channel).size_bytes).await
        };
        let evidence = Evidence {
            node: self.store.node().to_owned(),
            workdir: live.settled_plan().job.workdir.clone(),
            files: inputs.files.iter().zip(inputs.hashes()).map(describe).collect(),
            env_names: inputs.env.into_keys().collect(),
            stdin: hash(&live.stdin.path(), live.stdin.size_bytes()).await?,
            stdout: output(Channel::Stdout).await?,
            stderr: output(Channel::Stderr).await?,
        };
        Ok(self.signer.sign(&Statement::of(task, evidence))?)
    }

    pub async fn receipt(&self, caller: &Caller, id: Uuid) -> Result<Envelope, Error> {
        if !self.task(caller, id).await?.inspect(|task| task.done) {
            return Err(Error::NotDone);
        }
        self.store.tasks().receipt(id).await?.ok_or(Error::NotFound("receipt"))
    }

    /// The id and the PEM of each key that has signed receipts: this host's, or those of all a fleet's nodes.
    pub async fn receipt_keys(
        &self,
        cursor: Option<&str>,
        limit: u32,
    ) -> Result<Page<(String, String)>, Error> {
        let keys = match self.fleet {
            Some(_) => self.store.nodes().receipt_keys(cursor.unwrap_or_default(), limit + 1).await?,
            None => vec![(self.receipt_key().id(), self.receipt_key().pem())],
        };
        Ok(Page::of(keys, limit, |(id, _)| id.clone()))
    }

    pub fn receipt_key(&self) -> PublicKey {
        self.signer.public_key()
    }
}
