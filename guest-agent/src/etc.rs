//! Writes the machine's own files over the image's.

use std::path::Path;
use std::{fs, io};

/// Unlinks first, because an image may ship the path as a link to anywhere.
pub fn replace(path: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
    Path::new(path).parent().map_or(Ok(()), fs::create_dir_all)?;
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::write(path, content),
    }
}
