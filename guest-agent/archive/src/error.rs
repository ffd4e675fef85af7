//! Adds a path to an error.

use std::io;
use std::path::Path;

pub fn naming(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{path:?}: {error}"))
}
