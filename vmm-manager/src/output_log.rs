//! One output of a process, stored in a file as it comes. Every reader is served from that file, so a slow one
//! costs no memory. A byte's place in the file is its offset in the output, so writing one twice does no harm.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::make_private_folder;
use embercell_sys::threads::blocking;
use futures_util::{Stream, stream};
use nix::fcntl::{FallocateFlags, fallocate};

use crate::error::Error;

/// The most that one read returns.
pub const READ_BYTES: u64 = 256 << 10;
pub const PREVIEW_BYTES: u64 = 16 << 10;

#[derive(Clone)]
pub struct OutputLog(pub PathBuf);

impl OutputLog {
    /// It is zero if nothing has been written.
    pub fn size(&self) -> io::Result<u64> {
        Ok(unless_missing(self.0.metadata()).at("read", &self.0)?.map_or(0, |file| file.len()))
    }

    /// On return, readers can be told of the bytes.
    pub async fn write(&self, offset: u64, bytes: Bytes) -> io::Result<()> {
        let path = self.0.clone();
        let write = move || {
            if let Some(folder) = path.parent().filter(|_| offset == 0) {
                make_private_folder(folder)?;
            }
            File::options().write(true).create(true).truncate(false).open(&path)?.write_all_at(&bytes, offset)
        };
        blocking(write).await.doing("store output")
    }

    /// `length` bytes, or [`READ_BYTES`] if that is fewer.
    pub async fn read(&self, offset: u64, length: u64) -> io::Result<Bytes> {
        let log = self.clone();
        blocking(move || log.read_blocking(offset, length)).await
    }

    pub fn read_blocking(&self, offset: u64, length: u64) -> io::Result<Bytes> {
        let mut bytes = vec![0; length.min(READ_BYTES) as usize];
        if !bytes.is_empty() {
            File::open(&self.0)
                .and_then(|file| file.read_exact_at(&mut bytes, offset))
                .at("read", &self.0)?;
        }
        Ok(bytes.into())
    }

    /// Frees the disk space of all before `offset`, which then reads as zeros. It blocks.
    pub fn discard_before(&self, offset: u64) -> io::Result<()> {
        let file = File::options().write(true).open(&self.0).at("open", &self.0)?;
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(file, hole, 0, offset.cast_signed()).at("shorten", &self.0)
    }
}

/// The part of an output that can be read now.
pub struct Extent {
    pub first_offset: u64,
    pub size_bytes: u64,
    /// Its process has ended.
    pub done: bool,
}

/// An output, together with the record that says how far it has come.
pub trait OutputSource {
    /// For a reader that has come to `offset`. [`Self::changed`] waits for a change after this call.
    fn extent(&mut self, offset: Option<u64>) -> Extent;

    /// Some of the output from `offset` on. It is empty if there is nothing more yet.
    fn read(&self, offset: u64) -> impl Future<Output = Result<Bytes, Error>> + Send;

    fn changed(&mut self) -> impl Future<Output = Result<(), Error>> + Send;
}

/// The output from `offset` on, or else all that is kept: what there is now, or with `follow` all until the
/// process is done. Also returns where it begins.
pub fn stream_output<S: OutputSource>(
    mut source: S,
    offset: Option<u64>,
    follow: bool,
) -> Result<(u64, impl Stream<Item = Result<Bytes, Error>> + use<S>), Error> {
    let Extent { first_offset, size_bytes, .. } = source.extent(offset);
    let offset = offset.unwrap_or(first_offset);
    if offset > size_bytes {
        return Err(Error::OffsetPastEnd { size_bytes });
    }
    if offset < first_offset {
        return Err(Error::OutputDropped { first_offset });
    }
    let next = move |(mut source, offset, mut end): (S, u64, u64)| async move {
        loop {
            let Extent { size_bytes, done, .. } = source.extent(Some(offset));
            // A process that it left running may write for ever.
            end = if done { end.min(size_bytes) } else { end };
            let mut bytes = source.read(offset).await?;
            bytes.truncate(end.saturating_sub(offset).min(READ_BYTES) as usize);
            match bytes.len() as u64 {
                0 if done || !follow => return Ok(None),
                0 => source.changed().await?,
                length => return Ok(Some((bytes, (source, offset + length, end)))),
            }
        }
    };
    let end = if follow { u64::MAX } else { size_bytes };
    Ok((offset, stream::try_unfold((source, offset, end), next)))
}
