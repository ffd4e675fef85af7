//! Gives a `state_dir` to one service at a time.
//!
//! It is a record lock, which ends with its process. A `flock` would live on in a sandbox that a killed daemon
//! had forked and not yet started, and so keep out the next daemon, which is to remove that sandbox.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::error::IoContext;
use crate::files::make_private_folder;
use crate::threads::lock;

/// The locks that this process holds. A record lock does not exclude its own process, and is lost if that
/// process opens and closes the file again.
static HELD: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

pub struct StateLock {
    file: Option<File>,
    path: PathBuf,
}

impl StateLock {
    /// Returns `None` if the lock is already held, by this process or another.
    pub fn take(state_dir: &Path) -> io::Result<Option<Self>> {
        make_private_folder(state_dir)?;
        let path = state_dir.canonicalize().at("find", state_dir)?.join("lock");
        let mut held = lock(&HELD);
        if held.contains(&path) {
            return Ok(None);
        }
        let file = File::create(&path).at("make", &path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            outcome => outcome.map_err(io::Error::from).at("lock", &path)?,
        }
        held.insert(path.clone());
        Ok(Some(Self { file: Some(file), path }))
    }
}

impl Drop for StateLock {
    fn drop(&mut self) {
        drop(self.file.take());
        lock(&HELD).remove(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_one_holder_and_no_copy_of_its_descriptor_keeps_it() {
        let folder = tempfile::tempdir().unwrap();
        let first = StateLock::take(folder.path()).unwrap().unwrap();
        assert!(StateLock::take(&folder.path().join(".")).unwrap().is_none());
        let _as_a_fork_has_it = first.file.as_ref().unwrap().try_clone().unwrap();
        drop(first);
        assert!(StateLock::take(folder.path()).unwrap().is_some());
    }
}
