//! Reaches a Unix socket in a folder that a sandbox controls.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tokio::net::UnixStream;

use crate::error::IoContext;

/// A socket's inode, held open so that whoever owns its folder cannot swap it for a link.
pub struct PinnedSocket {
    inode: File,
    owner: u32,
}

impl PinnedSocket {
    /// Symlinks are followed in all but the last part of `path`, so the sandbox must control only that part.
    pub fn open(path: &Path, owner: u32) -> io::Result<Self> {
        let inode = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path);
        let inode = inode.at("open", path)?;
        if !inode.metadata()?.file_type().is_socket() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("{} is no socket", path.display()),
            ));
        }
        Ok(Self { inode, owner })
    }

    /// Leads to the pinned inode, and always fits the 107 bytes of a socket address.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.inode.as_raw_fd()).into()
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let stream = UnixStream::connect(self.path()).await?;
        match stream.peer_cred()?.uid() {
            uid if uid == self.owner => Ok(stream),
            uid => {
                Err(io::Error::new(io::ErrorKind::InvalidData, format!("a sandbox's socket is uid {uid}'s")))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_real_socket_of_the_right_user_is_reached() {
        let folder = tempfile::tempdir().unwrap();
        let real = folder.path().join("real");
        let link = folder.path().join("link");
        let _listener = tokio::net::UnixListener::bind(&real).unwrap();
        std::os::unix::fs::symlink(&real, &link).unwrap();
        let me = nix::unistd::geteuid().as_raw();

        assert!(PinnedSocket::open(&real, me).unwrap().connect().await.is_ok());
        assert!(PinnedSocket::open(&real, me + 1).unwrap().connect().await.is_err());
        assert!(PinnedSocket::open(&link, me).is_err());
    }
}
