//! Finds a file again after a build, under whatever name it then has. A new file with its old name does not match.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// The numbers of the device and of the inode.
pub type Inode = (u64, u64);

pub fn inode_of(found: &Metadata) -> Inode {
    (found.dev(), found.ino())
}

pub enum Identity {
    /// A file's inode changes when the overlay copies it, and a folder's may whenever nothing has it open.
    Open(File),
    /// While a file is open, runsc 20240729 goes on showing the setuid bit that a `chown` has cleared.
    Fixed(Inode),
}

impl Identity {
    pub fn follow(path: &Path) -> io::Result<Self> {
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path).map(Self::Open)
    }

    /// Call it once nothing changes the files any more. Only a folder stays open.
    pub fn finish(&mut self) -> io::Result<Inode> {
        let found = match self {
            Self::Open(file) => file.metadata()?,
            Self::Fixed(inode) => return Ok(*inode),
        };
        if !found.is_dir() {
            *self = Self::Fixed(inode_of(&found));
        }
        Ok(inode_of(&found))
    }
}
