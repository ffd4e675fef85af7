//! Signs a receipt as a task ends, while its inputs are still there.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use embercell_policy::InputFile;
use embercell_sys::error::IoContext;
use embercell_sys::threads::blocking;
use embercell_types::digest::Hasher;
use embercell_types::receipt::Envelope;
use embercell_types::record::{Channel, Task};
use serde_json::json;

use super::live::Live;
use crate::folders::Folders;
use crate::receipt::{Evidence, Hashed, Signer, Statement};

/// Hashes the first `size_bytes`, which are all that anyone is ever given.
async fn hash(path: &Path, size_bytes: u64) -> io::Result<Hashed> {
    let path = path.to_owned();
    let mut hasher = Hasher::default();
    if size_bytes == 0 {
        return Ok(Hashed { sha256: hasher.finish(), size_bytes });
    }
    blocking(move || {
        let mut file = File::open(&path).at("open", &path)?.take(size_bytes);
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = file.read(&mut buffer).at("read", &path)? {
            hasher.update(&buffer[..length]);
        }
        Ok(Hashed { sha256: hasher.finish(), size_bytes: size_bytes - file.limit() })
    })
    .await
}

pub async fn sign_receipt(
    signer: &Signer,
    folders: &Folders,
    node: &str,
    live: &Live,
    task: &Task,
) -> io::Result<Envelope> {
    let inputs = folders.load_inputs(task.id).await?;
    let describe = |(file, Hashed { sha256, size_bytes }): (&InputFile, Hashed)| match file {
        InputFile::Plain { path, mode } => {
            json!({"path": path, "mode": format!("{mode:04o}"), "sha256": sha256, "size_bytes": size_bytes})
        }
        InputFile::Tar { folder } => {
            json!({"path": folder, "unpack": "tar", "sha256": sha256, "size_bytes": size_bytes})
        }
    };
    let output = async |channel: Channel| {
        hash(&folders.output_of(task.id, task.attempt, channel).0, task.output(channel).size_bytes).await
    };
    let stdin = live.stdin(folders)?;
    let evidence = Evidence {
        node: node.to_owned(),
        workdir: live.settled_plan().job.workdir.clone(),
        files: inputs.files.iter().zip(inputs.hashes()).map(describe).collect(),
        env_names: inputs.env.into_keys().collect(),
        stdin: hash(&stdin.path(), stdin.size_bytes()).await?,
        stdout: output(Channel::Stdout).await?,
        stderr: output(Channel::Stderr).await?,
    };
    Ok(signer.sign(&Statement::of(task, evidence))?)
}
