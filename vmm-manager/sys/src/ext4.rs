//! A sandbox's writable disk: a sparse file with an empty ext4 in it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::Command;

use crate::error::IoContext;

pub fn format(path: &Path, bytes: u64) -> io::Result<()> {
    File::create_new(path).and_then(|file| file.set_len(bytes)).at("make", path)?;
    // No journal and no backup superblocks: the disk is thrown away, and every used block is copied per clone.
    let output = Command::new("mke2fs")
        // After a plain `su`, root's PATH lacks the folder of `mke2fs`.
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
