//! Carries an image's extended attributes through a build under gVisor, which shows the build none of them.
//!
//! Before the build, each file that has some is given a label: an attribute that holds its path. The label follows
//! the file as its attributes would, and is exchanged for them afterwards.

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, lgetxattr, lremovexattr, lsetxattr};
use rustix::io::Errno;
use walkdir::WalkDir;

use super::attributes::{CAPABILITY, XATTR_BYTES, xattr_names};
use super::paths;
use crate::digest;
use crate::error::unless_missing;
use crate::gauge::Gauge;

pub const LABEL: &str = "user.embercell.base-path";

/// Writes the path of each file and folder that needs a label, and a NUL after each.
pub fn list_paths_to_label(base: &Path, mut list: impl Write, gauge: &Gauge) -> io::Result<()> {
    for entry in WalkDir::new(base) {
        let entry = entry?;
        gauge.check()?;
        if !xattr_names(entry.path())?.is_empty() {
            let path = entry.path().strip_prefix(base).map_err(io::Error::other)?;
            list.write_all(&[b"/", path.as_os_str().as_bytes(), b"\0"].concat())?;
        }
    }
    list.flush()
}

/// Returns whether there was any label.
pub fn exchange_labels(base: &Path, root: &Path, gauge: &Gauge) -> io::Result<bool> {
    let (mut label, mut found_any) = (vec![0; XATTR_BYTES], false);
    for entry in WalkDir::new(root) {
        let entry = entry?;
        gauge.check()?;
        let length = match lgetxattr(entry.path(), LABEL, &mut label[..]) {
            Err(Errno::NODATA | Errno::NOTSUP) => continue,
            length => length?,
        };
        lremovexattr(entry.path(), LABEL)?;
        if let Some(original) = find(base, &label[..length])? {
            copy_xattrs(&original, entry.path())?;
        }
        found_any = true;
    }
    Ok(found_any)
}

/// The build could have written the label, so it must not lead out of `base`.
fn find(base: &Path, label: &[u8]) -> io::Result<Option<PathBuf>> {
    let parts = paths::parts(label)?;
    let Some((name, parents)) = parts.split_last() else { return Ok(Some(base.to_owned())) };
    let folder = paths::folder(base, parents, |_| Ok(false))?;
    folder.map(|folder| paths::child(base, &folder, name)).transpose()
}

fn copy_xattrs(old: &Path, new: &Path) -> io::Result<()> {
    let after = new.symlink_metadata()?;
    let before = unless_missing(old.symlink_metadata())?;
    let Some(before) = before.filter(|before| before.file_type() == after.file_type()) else { return Ok(()) };
    // On Linux, a write or a change of owner clears the capabilities.
    let keeps_capabilities = || -> io::Result<bool> {
        Ok(after.is_file()
            && (before.uid(), before.gid(), before.len()) == (after.uid(), after.gid(), after.len())
            && digest::of_file(old)? == digest::of_file(new)?)
    };
    let mut value = vec![0; XATTR_BYTES];
    for name in xattr_names(old)? {
        if name == CAPABILITY && !keeps_capabilities()? {
            continue;
        }
        let length = lgetxattr(old, name.as_slice(), &mut value[..])?;
        match lsetxattr(new, name.as_slice(), &value[..length], XattrFlags::CREATE) {
            // The build has set its own.
            Err(Errno::EXIST) => {}
            outcome => outcome?,
        }
    }
    // An ACL sets the mode too, which the build may have changed.
    fs::set_permissions(new, after.permissions())
}
