//! One snapshot, of a guest that has booted and has seen no tenant's data.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use embercell_images::content_dir::{Entry, Staging};
use embercell_sys::error::Doing;
use embercell_sys::sparse;
use embercell_types::record::Size;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::jail::Jail;
use super::{Blueprint, names};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    /// No two boots are alike, so the files of one must never be mixed with another's.
    boot: Uuid,
    pub foundation: String,
    image_digest: String,
    size: Size,
    /// Firecracker checks only the state file, and would run whatever the memory file holds.
    checksums: Vec<u64>,
}

/// It changes when any of a snapshot's files is written or replaced.
#[derive(Clone, PartialEq)]
pub struct Stamp(Vec<(u64, u64, i64, i64)>);

/// While it is open, no process collects it.
pub struct Snapshot {
    entry: Entry<Manifest>,
    pub stamp: Stamp,
    /// Under a shared lock. Its time of modification says when the snapshot was last in use.
    folder: File,
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    names::OF_SNAPSHOT.into_iter().map(|name| folder.join(name))
}

fn checksums(folder: &Path) -> io::Result<Vec<u64>> {
    files_in(folder).map(|path| sparse::checksum(&path)).collect()
}

fn stamp(folder: &Path) -> io::Result<Stamp> {
    let of = |path: PathBuf| {
        fs::metadata(&path)
            .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
            .at("find", &path)
    };
    files_in(folder).map(of).collect::<io::Result<_>>().map(Stamp)
}

impl Snapshot {
    pub fn publish(
        staging: Staging,
        key: &str,
        foundation: String,
        blueprint: &Blueprint,
    ) -> io::Result<Self> {
        for path in files_in(staging.path()) {
            chown(&path, Some(0), Some(0))?;
            fs::set_permissions(&path, Permissions::from_mode(0o444))?;
        }
        // Before it is on the shelf, where it could be collected.
        let folder = hold(staging.path())?;
        let manifest = Manifest {
            boot: Uuid::now_v7(),
            foundation,
            image_digest: blueprint.image.digest().to_string(),
            size: blueprint.size,
            checksums: checksums(staging.path())?,
        };
        let entry = staging.publish(key, manifest)?;
        Ok(Self { stamp: stamp(&entry.folder)?, entry, folder })
    }

    pub fn open(entry: Entry<Manifest>) -> io::Result<Self> {
        let folder = hold(&entry.folder)?;
        Ok(Self { stamp: stamp(&entry.folder)?, entry, folder })
    }

    pub fn id(&self) -> &str {
        &self.entry.id
    }

    /// Reads all of it.
    pub fn verify(&self) -> io::Result<()> {
        match checksums(&self.entry.folder)? == self.entry.manifest.checksums {
            true => Ok(()),
            false => Err(io::Error::other("its files no longer match their checksums")),
        }
    }

    /// Since it was opened.
    pub fn is_unchanged(&self) -> bool {
        stamp(&self.entry.folder).is_ok_and(|now| now == self.stamp)
    }

    /// The memory file has only the pages that the guest had used, so those are its working set.
    pub fn prefetch(&self) -> io::Result<()> {
        files_in(&self.entry.folder).try_for_each(|path| sparse::prefetch(&path))
    }

    /// Gives a jail all that a clone needs.
    pub fn provision(&self, jail: &mut Jail, blueprint: &Blueprint) -> io::Result<()> {
        jail.add_clone_of(&self.entry.folder, &blueprint.image.erofs())
    }
}

fn hold(folder: &Path) -> io::Result<File> {
    File::open(folder).and_then(|file| file.lock_shared().map(|()| file)).at("lock", folder)
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let _ = self.folder.set_modified(SystemTime::now());
    }
}
