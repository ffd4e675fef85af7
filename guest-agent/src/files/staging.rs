//! Keeps a call's content on the guest's disk until all of it has arrived.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use embercell_protocol::frame::CHUNK_BYTES;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Each piece is freed once it has been read, so the content never needs room on the disk twice.
const PIECE_BYTES: u64 = 4 << 20;
const PREFIX: &str = ".embercell-staging-";

/// The content is in unlinked files, so they are freed however the helper ends.
pub struct Staged {
    pieces: VecDeque<File>,
    pub size: u64,
}

/// Whether this names a staging file. Each has a name for a moment, because gVisor has no `O_TMPFILE`.
pub fn is_temporary(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

fn unnamed_file(folder: &Path) -> io::Result<File> {
    let nanoseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let path = folder.join(format!("{PREFIX}{}-{nanoseconds}", std::process::id()));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
    fs::remove_file(path).map(|()| file)
}

impl Staged {
    /// Stores the content in /tmp, or in `folder` if the user cannot write there.
    pub fn receive(content: &mut impl BufRead, folder: &Path) -> io::Result<Self> {
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        let mut staged = Self { pieces: VecDeque::new(), size: 0 };
        while !content.fill_buf()?.is_empty() {
            let mut piece = unnamed_file("/tmp".as_ref()).or_else(|_| unnamed_file(folder))?;
            staged.size += io::copy(&mut content.take(PIECE_BYTES), &mut piece)?;
            piece.rewind()?;
            staged.pieces.push_back(piece);
        }
        Ok(staged)
    }

    /// Lets `inspect` read the content without consuming it.
    pub fn preview(&self, inspect: impl FnOnce(&mut dyn Read) -> io::Result<()>) -> io::Result<()> {
        inspect(&mut BufReader::with_capacity(CHUNK_BYTES, Pieces(self.pieces.iter().collect())))?;
        self.pieces.iter().try_for_each(|mut piece| piece.rewind())
    }

    pub fn into_reader(self) -> impl BufRead {
        BufReader::with_capacity(CHUNK_BYTES, Pieces(self.pieces))
    }

    /// Readers of the bytes before `offset`, and of those from there on.
    pub fn split_at(mut self, offset: u64) -> io::Result<(impl BufRead, impl BufRead)> {
        let mut rest = self.pieces.split_off(self.pieces.len().min((offset / PIECE_BYTES) as usize));
        let mut start_of_rest = Vec::new();
        if let Some(piece) = rest.front_mut() {
            piece.take(offset % PIECE_BYTES).read_to_end(&mut start_of_rest)?;
        }
        let head = self.into_reader().chain(io::Cursor::new(start_of_rest));
        Ok((head, BufReader::with_capacity(CHUNK_BYTES, Pieces(rest))))
    }
}

struct Pieces<R>(VecDeque<R>);

impl<R: Read> Read for Pieces<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(piece) = self.0.front_mut() {
            match piece.read(buffer)? {
                0 if !buffer.is_empty() => drop(self.0.pop_front()),
                length => return Ok(length),
            }
        }
        Ok(0)
    }
}
