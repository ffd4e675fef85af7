//! A sandbox's writable disk: a sparse file with an empty ext4 in it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::Command;

use embercell_images::error::Doing;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

pub fn format(path: &Path, bytes: u64) -> io::Result<()> {
    File::create_new(path).and_then(|file| file.set_len(bytes)).at("make", path)?;
    // No journal and no backup superblocks: the disk is thrown away, and every used block is copied per clone.
    let output = Command::new("mke2fs")
        // After a plain `su`, root's PATH lacks it.
        .env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin")
        .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-m", "0"])
        .args(["-O", "^has_journal,^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,num_backup_sb=0"])
        .arg(path)
        .output()
        .doing("run mke2fs, from the e2fsprogs package")?;
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "mke2fs failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
    }
}

/// Copies only what is not a hole.
pub fn copy_sparse(source: &Path, mut target: &File) -> io::Result<()> {
    let mut copy = || -> io::Result<()> {
        let mut source = &File::open(source)?;
        target.set_len(source.metadata()?.len())?;
        let mut end = 0;
        loop {
            let start = match lseek(source, end, Whence::SeekData) {
                Err(Errno::ENXIO) => return Ok(()),
                found => found?,
            };
            end = lseek(source, start, Whence::SeekHole)?;
            source.seek(SeekFrom::Start(start.cast_unsigned()))?;
            target.seek(SeekFrom::Start(start.cast_unsigned()))?;
            io::copy(&mut source.take(end.abs_diff(start)), &mut target)?;
        }
    };
    copy().at("copy", source)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_and_the_same_holes() {
        let (source, target) =
            (tempfile::NamedTempFile::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
        source.as_file().set_len(32 << 20).unwrap();
        for offset in [0, 5_000_001, 20 << 20] {
            source.as_file().write_all_at(b"data", offset).unwrap();
        }
        copy_sparse(source.path(), target.as_file()).unwrap();
        assert!(std::fs::read(&source).unwrap() == std::fs::read(&target).unwrap());
        assert!(target.as_file().metadata().unwrap().blocks() * 512 < 8 << 20);
    }
}
