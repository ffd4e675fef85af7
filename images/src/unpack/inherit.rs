//! Gives a built tree the extended attributes of its base, which gVisor does not show to a build.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};
use rustix::io::Errno;
use walkdir::WalkDir;

use super::attributes::{CAPABILITY, XATTR_BYTES, xattr_names};
use crate::digest;
use crate::gauge::Gauge;

/// For each file and folder that the build has left in place. Returns whether there was one.
pub fn inherit_xattrs(base: &Path, root: &Path, gauge: &Gauge) -> io::Result<bool> {
    let (mut entries, mut has_inherited) = (WalkDir::new(base).into_iter(), false);
    while let Some(entry) = entries.next().transpose()? {
        gauge.check()?;
        let (old, kind) = (entry.path(), entry.file_type());
        let new = root.join(old.strip_prefix(base).map_err(io::Error::other)?);
        let Some(found) = new.symlink_metadata().ok().filter(|found| found.file_type() == kind) else {
            // The build may have put a link there, which the host must not follow.
            if kind.is_dir() {
                entries.skip_current_dir();
            }
            continue;
        };
        let names = xattr_names(old)?;
        if !names.is_empty() && is_left_in_place(old, &new, &found)? {
            copy(&names, old, &new, &found)?;
            has_inherited = true;
        }
    }
    Ok(has_inherited)
}

/// What was deleted and made again is new. A folder's time changes with its entries, so one old entry will do.
fn is_left_in_place(old: &Path, new: &Path, found: &Metadata) -> io::Result<bool> {
    let time = |path: &Path| path.symlink_metadata().ok().map(|found| found.mtime());
    let has_same_time = time(old) == Some(found.mtime());
    if !found.is_dir() {
        return Ok(found.is_file() && has_same_time && digest::of_file(old)? == digest::of_file(new)?);
    }
    let is_kept = |entry: fs::DirEntry| time(&entry.path()) == time(&new.join(entry.file_name()));
    Ok(has_same_time || fs::read_dir(old)?.flatten().any(is_kept))
}

fn copy(names: &[Vec<u8>], old: &Path, new: &Path, found: &Metadata) -> io::Result<()> {
    let (before, mut value) = (old.symlink_metadata()?, vec![0; XATTR_BYTES]);
    // On Linux, a change of owner clears the capabilities.
    let has_same_owner = (before.uid(), before.gid()) == (found.uid(), found.gid());
    for name in names.iter().map(Vec::as_slice).filter(|name| has_same_owner || *name != CAPABILITY) {
        let length = lgetxattr(old, name, &mut value[..])?;
        match lsetxattr(new, name, &value[..length], XattrFlags::CREATE) {
            // The build has set its own.
            Err(Errno::EXIST) => {}
            outcome => outcome?,
        }
    }
    // An ACL sets the mode too, which the build may have changed.
    fs::set_permissions(new, found.permissions())
}
