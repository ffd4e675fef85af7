//! The extended attributes of one file, which gVisor does not show. The agent keeps the file open, so they stay with
//! it under any name, and a new file that takes its name has none.

use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use embercell_protocol::message::Xattr;

use crate::files::{Inode, xattr_names};

const CAPABILITY: &[u8] = b"security.capability";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";

pub struct HiddenXattrs {
    file: File,
    xattrs: Vec<Xattr>,
    /// Of a file with capabilities, which Linux clears at a write or a change of owner.
    fingerprint: Option<u64>,
}

impl HiddenXattrs {
    pub fn follow(path: &Path, mut xattrs: Vec<Xattr>) -> io::Result<Self> {
        // Those that this gVisor does show are the build's to change.
        let shown = xattr_names(path);
        xattrs.retain(|(name, _)| !shown.contains(name));
        let file = File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
        let has_capability = xattrs.iter().any(|(name, _)| name == CAPABILITY);
        let fingerprint = has_capability.then(|| fingerprint(&file, &file.metadata()?)).transpose()?;
        Ok(Self { file, xattrs, fingerprint })
    }

    /// As Linux would have them after what the build did. A file's inode changes when the overlay copies it.
    pub fn now(&self) -> io::Result<(Inode, Vec<Xattr>)> {
        let (found, mut xattrs) = (self.file.metadata()?, self.xattrs.clone());
        if self.fingerprint.is_some() && self.fingerprint != Some(fingerprint(&self.file, &found)?) {
            xattrs.retain(|(name, _)| name != CAPABILITY);
        }
        for (_, acl) in xattrs.iter_mut().filter(|(name, _)| name == ACCESS_ACL) {
            apply_mode(acl, found.mode());
        }
        Ok(((found.dev(), found.ino()), xattrs))
    }
}

/// Of the owner and the content.
fn fingerprint(file: &File, found: &Metadata) -> io::Result<u64> {
    let (mut hasher, mut chunk) = (DefaultHasher::new(), Vec::new());
    hasher.write_u32(found.uid());
    hasher.write_u32(found.gid());
    if found.is_file() {
        let content = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        while (&content).take(1 << 20).read_to_end(&mut chunk)? > 0 {
            hasher.write(&chunk);
            chunk.clear();
        }
    }
    Ok(hasher.finish())
}

/// As `chmod` does. After a version of 4 bytes, each entry has 8: its tag in the first, its permissions in the third.
fn apply_mode(acl: &mut [u8], mode: u32) {
    const OWNER: u8 = 0x01;
    const GROUP: u8 = 0x04;
    const MASK: u8 = 0x10;
    const OTHERS: u8 = 0x20;
    let (entries, _) = acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>();
    let group_class = if entries.iter().any(|[tag, ..]| *tag == MASK) { MASK } else { GROUP };
    for (class, shift) in [(OWNER, 6), (group_class, 3), (OTHERS, 0)] {
        for [_, _, permissions, ..] in entries.iter_mut().filter(|[tag, ..]| *tag == class) {
            *permissions = (mode >> shift & 0o7) as u8;
        }
    }
}
