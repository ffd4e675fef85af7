//! A helper's standard output.

use std::fs::File;
use std::io::{self, BufWriter};
use std::os::fd::AsFd;

use embercell_protocol::frame::CHUNK_BYTES;

/// Bypasses `Stdout`, which would search every byte for a newline.
pub fn binary_stdout() -> io::Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(CHUNK_BYTES, File::from(io::stdout().as_fd().try_clone_to_owned()?)))
}
