//! Works on the parts of a file that are not holes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use embercell_images::error::Doing;
use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::unistd::{Whence, lseek};
use xxhash_rust::xxh64::Xxh64;

const PAGE: u64 = 4096;
/// The kernel cuts a request to read ahead down to the disk's window, which is at least this by default.
const READ_AHEAD_BYTES: u64 = 128 << 10;

fn for_each_extent(file: &File, mut visit: impl FnMut(Range<u64>) -> io::Result<()>) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            found => found?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        visit(start.cast_unsigned()..end.cast_unsigned())?;
    }
}

pub fn copy(source: &Path, mut target: &File) -> io::Result<()> {
    let mut copy = || -> io::Result<()> {
        let mut source = &File::open(source)?;
        target.set_len(source.metadata()?.len())?;
        for_each_extent(source, |Range { start, end }| {
            source.seek(SeekFrom::Start(start))?;
            target.seek(SeekFrom::Start(start))?;
            io::copy(&mut source.take(end - start), &mut target).map(drop)
        })
    };
    copy().at("copy", source)
}

/// It finds damage, not forgery. Zeros count as a hole does, since a backup may turn one into the other.
pub fn checksum(path: &Path) -> io::Result<u64> {
    let sum = || -> io::Result<u64> {
        let file = File::open(path)?;
        let (length, mut buffer) = (file.metadata()?.len(), vec![0; 16 * PAGE as usize]);
        let (mut hasher, mut offset) = (Xxh64::new(length), 0);
        for_each_extent(&file, |Range { start, end }| {
            offset = offset.max(start / PAGE * PAGE);
            let end = end.next_multiple_of(PAGE).min(length);
            while offset < end {
                let piece = &mut buffer[..(end - offset).min(16 * PAGE) as usize];
                file.read_exact_at(piece, offset)?;
                for page in piece.chunks(PAGE as usize) {
                    if *page != [0; PAGE as usize][..page.len()] {
                        hasher.update(&offset.to_le_bytes());
                        hasher.update(page);
                    }
                    offset += page.len() as u64;
                }
            }
            Ok(())
        })?;
        Ok(hasher.digest())
    };
    sum().at("read", path)
}

/// Has the kernel read it into the page cache, and does not wait for that.
pub fn prefetch(path: &Path) -> io::Result<()> {
    let file = File::open(path).at("open", path)?;
    for_each_extent(&file, |extent| {
        extent.clone().step_by(READ_AHEAD_BYTES as usize).try_for_each(|start| {
            let length = (extent.end - start).min(READ_AHEAD_BYTES).cast_signed();
            Ok(posix_fadvise(&file, start.cast_signed(), length, PosixFadviseAdvice::POSIX_FADV_WILLNEED)?)
        })
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use tempfile::NamedTempFile;

    use super::*;

    fn with_data_at(offsets: &[u64]) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len((32 << 20) + 7).unwrap();
        offsets.iter().for_each(|offset| file.as_file().write_all_at(b"data", *offset).unwrap());
        file
    }

    #[test]
    fn a_copy_has_the_same_bytes_and_the_same_holes() {
        let (source, target) = (with_data_at(&[0, 5_000_001, 20 << 20]), NamedTempFile::new().unwrap());
        copy(source.path(), target.as_file()).unwrap();
        assert!(std::fs::read(&source).unwrap() == std::fs::read(&target).unwrap());
        assert!(target.as_file().metadata().unwrap().blocks() * 512 < 8 << 20);
    }

    #[test]
    fn a_checksum_sees_every_change_but_the_filling_of_holes() {
        let sum = |file: &NamedTempFile| checksum(file.path()).unwrap();
        let (original, filled) = (with_data_at(&[8192]), NamedTempFile::new().unwrap());
        std::fs::write(&filled, std::fs::read(&original).unwrap()).unwrap();
        assert_eq!(sum(&filled), sum(&original));
        filled.as_file().set_len(32 << 20).unwrap();
        for changed in
            [filled, with_data_at(&[]), with_data_at(&[4096]), with_data_at(&[8192, (32 << 20) + 3])]
        {
            assert_ne!(sum(&changed), sum(&original));
        }
    }
}
