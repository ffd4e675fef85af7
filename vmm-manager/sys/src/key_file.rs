//! A secret key on disk: 64 hex digits, in a file that only its owner can read.

use std::io::{self, Write};
use std::path::Path;

use crate::error::{IoContext, unless_missing};
use crate::files::{make_private_folder, sync};
use crate::random::random_bytes;

pub fn read(path: &Path) -> io::Result<Option<[u8; 32]>> {
    let Some(text) = unless_missing(std::fs::read(path)).at("read", path)? else { return Ok(None) };
    let key = hex::decode(text.trim_ascii()).ok().and_then(|key| key.try_into().ok());
    key.map(Some).ok_or(io::Error::other("it must hold 64 hex digits")).at("read", path)
}

/// Creates a key file with a random key. A file that already exists, or that another process creates
/// meanwhile, is kept.
pub fn make(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("/"));
    if path.exists() {
        return Ok(());
    }
    make_private_folder(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder).at("write in", folder)?;
    writeln!(file, "{}", hex::encode(random_bytes::<32>()?))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => {
            Err(failed.error).at("make", path)
        }
        _ => sync(folder),
    }
}
