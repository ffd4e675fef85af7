//! Opens the files and makes the folders that a file call names.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub fn make_parent(path: &str) -> io::Result<()> {
    let made = Path::new(path).parent().map_or(Ok(()), fs::create_dir_all);
    made.map_err(|error| {
        if error.kind() == ErrorKind::AlreadyExists { ErrorKind::NotADirectory.into() } else { error }
    })
}

/// Refuses a pipe or a device, which could block the caller for ever.
pub fn open_regular(options: &mut fs::OpenOptions, path: impl AsRef<Path>) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::new(ErrorKind::IsADirectory, "it is not a regular file")),
    }
}
