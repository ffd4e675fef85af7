//! Gives a file its owner, mode, extended attributes and time. Nothing here follows a link.

use std::fs::{self, Permissions};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};

use super::entries::{Entry, Kind};
use crate::rejection::Cause;

pub const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// The kernel's limit on the size of an attribute's value, and of a file's list of attribute names.
const XATTR_BYTES: usize = 64 << 10;

/// A name and a value.
pub type Xattr = (Vec<u8>, Vec<u8>);

/// Whether an image may set this attribute. The others are dropped, because they control the host kernel's
/// overlays and security modules.
fn is_kept(name: &[u8]) -> bool {
    name.starts_with(b"user.")
        || [DEFAULT_ACL, b"system.posix_acl_access", b"security.capability"].contains(&name)
}

pub fn apply(path: &Path, entry: &Entry) -> io::Result<()> {
    // In this order, because a change of owner clears the setuid bit and the capabilities.
    lchown(path, Some(entry.uid), Some(entry.gid))?;
    if entry.kind != Kind::Symlink {
        fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
    }
    let can_have_any = matches!(entry.kind, Kind::File | Kind::Folder);
    for (name, value) in entry.xattrs.iter().filter(|(name, _)| can_have_any && is_kept(name)) {
        rustix::fs::lsetxattr(path, name.as_slice(), value, XattrFlags::empty()).map_err(|error| {
            let name = name.escape_ascii();
            Cause::Malformed.because(format_args!("the host cannot store its attribute {name}: {error}"))
        })?;
    }
    set_time(path, entry.modified)
}

/// Removes the attributes that a folder had in a lower layer, or that a new file inherited from its folder.
pub fn clear_xattrs(path: &Path) -> io::Result<()> {
    Ok(xattr_names(path)?.iter().try_for_each(|name| rustix::fs::lremovexattr(path, name.as_slice()))?)
}

/// Lists the file's attributes that pass [`is_kept`].
fn xattr_names(path: &Path) -> io::Result<Vec<Vec<u8>>> {
    let mut buffer = [MaybeUninit::uninit(); XATTR_BYTES];
    let names: &[u8] = match rustix::fs::llistxattr(path, &mut buffer) {
        Err(rustix::io::Errno::NOTSUP) => &[],
        listed => listed?.0,
    };
    Ok(names.split(|byte| *byte == 0).filter(|name| is_kept(name)).map(Vec::from).collect())
}

pub fn read_xattrs(path: &Path) -> io::Result<Vec<Xattr>> {
    let mut buffer = [MaybeUninit::uninit(); XATTR_BYTES];
    let read = |name: Vec<u8>| {
        let (value, _) = rustix::fs::lgetxattr(path, name.as_slice(), &mut buffer)?;
        Ok((name, value.to_vec()))
    };
    xattr_names(path)?.into_iter().map(read).collect()
}

pub fn time_of(path: &Path) -> io::Result<(i64, u32)> {
    path.symlink_metadata().map(|found| (found.mtime(), found.mtime_nsec() as u32))
}

pub fn set_time(path: &Path, (tv_sec, nanoseconds): (i64, u32)) -> io::Result<()> {
    let time = Timespec { tv_sec, tv_nsec: nanoseconds.into() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Runs `change`, and then restores the folder's modification time.
pub fn keeping_time(folder: &Path, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let time = time_of(folder)?;
    change().and_then(|()| set_time(folder, time))
}
