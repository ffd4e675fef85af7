//! Stores a task's input files.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use embercell_protocol::files::Incoming;

/// Stores what `record` announces, reading its content from `input`.
pub fn store(record: Incoming, input: &mut impl Read) -> Result<()> {
    match record {
        Incoming::File { path, mode, size } => write_file(Path::new(&path), mode, input.take(size))
            .with_context(|| format!("cannot write {path}")),
        Incoming::Tar { folder, size } => unpack(&folder, input.take(size))
            .with_context(|| format!("cannot unpack the tar archive in {folder}")),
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
