//! What the helper for a call on files sends back.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use bytes::Bytes;
use embercell_protocol::file_calls::FileReply;
use embercell_protocol::frame::{self, CHUNK_BYTES};

use super::entry::Describer;
use super::stdout::binary_stdout;

/// Bytes that are written to it are sent as chunks.
pub struct Replies {
    output: BufWriter<File>,
    pub describer: Describer,
}

impl Replies {
    pub fn open() -> io::Result<Self> {
        Ok(Self { output: binary_stdout()?, describer: Describer::new() })
    }

    pub fn send(&mut self, reply: &FileReply) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame::encode(reply, &mut bytes).map_err(io::Error::other)?;
        self.output.write_all(&bytes)
    }

    pub fn describe(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.send(&FileReply::Entry(self.describer.describe(path.as_ref())?))
    }
}

impl Write for Replies {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.send(&FileReply::Chunk(Bytes::copy_from_slice(chunk))).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
