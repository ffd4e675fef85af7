//! A tenant's microVM on disk. The files never change, so those who share them have hard links.
//!
//! Every later release reads the manifest, so only add fields.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use embercell_sys::error::{Doing, unless_missing};
use embercell_sys::files::names_in;
use embercell_sys::host::Cpu;
use embercell_sys::sparse;
use embercell_types::record::Versions;
use serde::{Deserialize, Serialize};

use super::names;

const MANIFEST: &str = "manifest.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Manifest {
    pub versions: Versions,
    pub cpu: Cpu,
    /// Of the state and the memory. Absent if only the disk was saved.
    pub checksums: Option<[u64; 2]>,
}

#[derive(Debug, Clone)]
pub struct Saved {
    pub(super) folder: PathBuf,
    pub manifest: Manifest,
    pub size_bytes: u64,
}

/// Why saved memory cannot be loaded. The disk beside it can still be booted.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Incompatible(pub String);

impl Saved {
    /// The manifest comes last, so a folder that has one is whole.
    pub(super) fn finish(folder: &Path, manifest: &Manifest) -> io::Result<Self> {
        fs::write(folder.join(MANIFEST), serde_json::to_vec_pretty(manifest)?).at("write in", folder)?;
        Self::open(folder)?.ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn open(folder: &Path) -> io::Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        let Some(bytes) = unless_missing(fs::read(&path)).at("read", &path)? else { return Ok(None) };
        let manifest = serde_json::from_slice(&bytes).at("understand", &path)?;
        let sizes =
            names_in(folder)?.into_iter().map(|name| Ok(folder.join(name).metadata()?.blocks() * 512));
        Ok(Some(Self { size_bytes: sizes.sum::<io::Result<u64>>()?, folder: folder.to_owned(), manifest }))
    }

    pub fn has_memory(&self) -> bool {
        self.manifest.checksums.is_some()
    }

    /// Those who share the files keep theirs.
    pub fn without_memory(self) -> io::Result<Self> {
        for path in [MANIFEST, names::STATE, names::MEMORY].map(|name| self.folder.join(name)) {
            unless_missing(fs::remove_file(&path)).at("remove", &path)?;
        }
        Self::finish(&self.folder, &Manifest { checksums: None, ..self.manifest })
    }

    pub fn is_whole(&self) -> bool {
        let needed = if self.has_memory() { &names::OF_SNAPSHOT[..] } else { &[names::DISK] };
        needed.iter().all(|name| self.folder.join(name).exists())
    }

    /// A guest has chosen its code for the CPU that it booted on, and would crash without any part of that.
    pub fn check_cpu(&self) -> Result<(), Incompatible> {
        let (then, now) = (&self.manifest.cpu, Cpu::of_this_host());
        match then.flags.iter().find(|flag| !now.flags.contains(flag)) {
            _ if then.model != now.model => Err(Incompatible(format!(
                "it was saved on a {}, and this host has a {}",
                then.model, now.model
            ))),
            Some(flag) => Err(Incompatible(format!("the host's CPU no longer has the feature {flag}"))),
            None => Ok(()),
        }
    }

    /// Reads all of the memory. Firecracker would run whatever the file holds.
    pub fn verify(&self) -> Result<(), Incompatible> {
        match [names::STATE, names::MEMORY].map(|name| sparse::checksum(&self.folder.join(name))) {
            [Ok(state), Ok(memory)] if Some([state, memory]) == self.manifest.checksums => Ok(()),
            _ => Err(Incompatible("its memory is damaged".into())),
        }
    }
}
