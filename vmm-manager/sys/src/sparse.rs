//! Works on the parts of a file that are not holes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::unistd::{Whence, lseek};
use xxhash_rust::xxh64::Xxh64;

use crate::error::IoContext;

const PAGE: u64 = 4096;
const PIECE: u64 = 64 * PAGE;
/// The kernel cuts a request to read ahead down to the disk's window, which is at least this by default.
const READ_AHEAD_BYTES: u64 = 128 << 10;

pub fn for_each_extent(file: &File, mut visit: impl FnMut(Range<u64>) -> io::Result<()>) -> io::Result<()> {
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

pub fn copy(source: &Path, target: &File) -> io::Result<()> {
    File::open(source).and_then(|source| copy_open(&source, target)).at("copy", source)
}

pub fn copy_open(mut source: &File, mut target: &File) -> io::Result<()> {
    target.set_len(source.metadata()?.len())?;
    for_each_extent(source, |Range { start, end }| {
        source.seek(SeekFrom::Start(start))?;
        target.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target).map(drop)
    })
}

/// Leaves a hole for each page of zeros. Returns the copy's [`checksum`].
pub fn copy_without_zeros(source: &File, target: &File) -> io::Result<u64> {
    target.set_len(source.metadata()?.len())?;
    sum_of_pages(source, |offset, pages| target.write_all_at(pages, offset))
}

/// A checksum that detects damage, not forgery. Zeros and holes count the same, since a backup may turn one
/// into the other.
pub fn checksum(path: &Path) -> io::Result<u64> {
    File::open(path).and_then(|file| sum_of_pages(&file, |_, _| Ok(()))).at("read", path)
}

/// Computes the checksum, and calls `visit` for each run of pages that are not all zeros.
fn sum_of_pages(file: &File, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<u64> {
    let length = file.metadata()?.len();
    let mut buffer = vec![0; PIECE as usize];
    let mut hasher = Xxh64::new(length);
    let mut offset = 0;
    for_each_extent(file, |Range { start, end }| {
        offset = offset.max(start / PAGE * PAGE);
        let end = end.next_multiple_of(PAGE).min(length);
        while offset < end {
            let piece = &mut buffer[..(end - offset).min(PIECE) as usize];
            file.read_exact_at(piece, offset)?;
            let mut run_start = 0;
            let mut position = 0;
            for page in piece.chunks(PAGE as usize) {
                if *page == [0; PAGE as usize][..page.len()] {
                    visit(offset + run_start as u64, &piece[run_start..position])?;
                    run_start = position + page.len();
                } else {
                    hasher.update(&(offset + position as u64).to_le_bytes());
                    hasher.update(page);
                }
                position += page.len();
            }
            visit(offset + run_start as u64, &piece[run_start..])?;
            offset += position as u64;
        }
        Ok(())
    })?;
    Ok(hasher.digest())
}

/// Asks the kernel to read the file into the page cache, without waiting for the read.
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
        let source = with_data_at(&[0, 5_000_001, 20 << 20]);
        let target = NamedTempFile::new().unwrap();
        copy(source.path(), target.as_file()).unwrap();
        assert!(std::fs::read(&source).unwrap() == std::fs::read(&target).unwrap());
        assert!(target.as_file().metadata().unwrap().blocks() * 512 < 8 << 20);
    }

    #[test]
    fn a_copy_without_zeros_has_the_same_bytes_and_holes_for_the_zeros() {
        let source = NamedTempFile::new().unwrap();
        let target = NamedTempFile::new().unwrap();
        let bytes = std::fs::read(with_data_at(&[4094, 262_142, 20 << 20, (32 << 20) + 3])).unwrap();
        std::fs::write(&source, &bytes).unwrap();
        let sum = copy_without_zeros(source.as_file(), target.as_file()).unwrap();
        assert!(std::fs::read(&target).unwrap() == bytes);
        assert_eq!(sum, checksum(target.path()).unwrap());
        assert!(target.as_file().metadata().unwrap().blocks() * 512 < 8 << 20);
    }

    #[test]
    fn a_checksum_sees_every_change_but_the_filling_of_holes() {
        let sum = |file: &NamedTempFile| checksum(file.path()).unwrap();
        let original = with_data_at(&[8192]);
        let filled = NamedTempFile::new().unwrap();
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
