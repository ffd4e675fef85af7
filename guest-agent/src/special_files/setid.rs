//! gVisor's overlay copies a file or folder at its first change, and the copy has no setuid or setgid bit. Afterwards
//! that looks like the build's own `chmod`. So each is copied before the build, by a `chmod` that sets its bits again.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::identity::{Inode, inode_of};

#[derive(Default)]
pub struct SetidFiles {
    /// The copy of each file that has several names.
    copies: BTreeMap<Inode, PathBuf>,
    /// A copy changes the time of the folders above it.
    folder_times: BTreeMap<PathBuf, SystemTime>,
}

impl SetidFiles {
    pub fn preserve(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        for folder in path.ancestors().skip(1) {
            if !self.folder_times.contains_key(folder) {
                self.folder_times.insert(folder.to_owned(), folder.metadata()?.modified()?);
            }
        }
        let found = path.symlink_metadata()?;
        if found.is_file() && found.nlink() > 1 {
            let copy = self.copies.entry(inode_of(&found)).or_insert_with(|| path.to_owned());
            if copy != path {
                // This name still leads to the original.
                fs::remove_file(path).and_then(|()| fs::hard_link(copy, path))?;
                // runsc 20240729 gives a file to whoever links to it.
                lchown(path, Some(found.uid()), Some(found.gid()))?;
            }
        }
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    pub fn restore_times(&mut self) -> io::Result<()> {
        let mut times = std::mem::take(&mut self.folder_times).into_iter();
        times.try_for_each(|(folder, time)| File::open(folder)?.set_modified(time))
    }
}
