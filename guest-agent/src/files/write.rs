//! Stores a task's input files, and the labels of a build's files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use embercell_protocol::files::Incoming;
use rustix::fs::XattrFlags;

use crate::etc::{MOUNTS, OWN_FILES};

/// Stores what `record` announces, reading its content from `input`.
pub fn store(record: Incoming, input: &mut impl BufRead) -> Result<()> {
    match record {
        Incoming::File { path, mode, size } => write_file(Path::new(&path), mode, input.take(size))
            .with_context(|| format!("cannot write {path}")),
        Incoming::Tar { folder, size } => unpack(&folder, input.take(size))
            .with_context(|| format!("cannot unpack the tar archive in {folder}")),
        Incoming::Labels { attribute, size } => label(&attribute, input.take(size)),
    }
}

fn write_file(path: &Path, mode: u32, mut content: impl Read) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    let mut file = File::create(path)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))
}

fn unpack(folder: &str, mut content: impl Read) -> io::Result<()> {
    embercell_archive::unpack(&mut content, folder.as_ref())?;
    // An archive is padded past its last entry.
    io::copy(&mut content, &mut io::sink()).map(drop)
}

fn label(attribute: &str, paths: impl BufRead) -> Result<()> {
    let mut first_names = BTreeMap::new();
    let mut label_one = |path: &Path| {
        let found = path.symlink_metadata()?;
        let first = first_names.entry((found.dev(), found.ino())).or_insert_with(|| path.to_owned());
        if first == path {
            return Ok(rustix::fs::lsetxattr(
                path,
                attribute,
                path.as_os_str().as_bytes(),
                XattrFlags::empty(),
            )?);
        }
        // The overlay copied the file to label it, and this hard link still leads to the original.
        fs::remove_file(path).and_then(|()| fs::hard_link(first, path))
    };
    for path in paths.split(0) {
        let path = PathBuf::from(OsString::from_vec(path?));
        if !MOUNTS.iter().chain(&OWN_FILES).any(|own| path.starts_with(own)) {
            label_one(&path).with_context(|| format!("cannot label {}", path.display()))?;
        }
    }
    Ok(())
}
