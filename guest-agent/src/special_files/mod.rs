//! Under gVisor, keeps a build from losing the setuid and setgid bits and the extended attributes of its base.

mod setid;
mod xattrs;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use embercell_protocol::frame;
use embercell_protocol::message::SpecialFile;
use rustix::fs::MemfdFlags;

use self::setid::SetidFiles;
use self::xattrs::HiddenXattrs;
use crate::etc::{MOUNTS, OWN_FILES};

#[derive(Default)]
pub struct SpecialFiles {
    setid: RefCell<SetidFiles>,
    /// By the name in the base, since a call may be repeated.
    hidden: RefCell<BTreeMap<PathBuf, HiddenXattrs>>,
}

impl SpecialFiles {
    pub fn preserve(&self, files: Vec<SpecialFile>) -> Result<()> {
        let mut setid = self.setid.borrow_mut();
        for SpecialFile { path, mode, xattrs } in files {
            let path = PathBuf::from(OsString::from_vec(path));
            if MOUNTS.iter().chain(&OWN_FILES).any(|own| path.starts_with(own)) {
                continue;
            }
            if let Some(mode) = mode {
                setid
                    .preserve(&path, mode)
                    .with_context(|| format!("cannot keep the mode of {}", path.display()))?;
            }
            if !xattrs.is_empty() {
                let hidden = HiddenXattrs::follow(&path, xattrs)
                    .with_context(|| format!("cannot keep the attributes of {}", path.display()))?;
                self.hidden.borrow_mut().insert(path, hidden);
            }
        }
        setid.restore_times().context("cannot restore a folder's time")
    }

    /// The input of the helper that exports the root: a frame with each file's inode, and the attributes to add to it.
    pub fn xattrs_to_export(&self) -> Result<File> {
        let mut frames = Vec::new();
        for hidden in self.hidden.borrow().values() {
            frame::encode(&hidden.now()?, &mut frames)?;
        }
        let mut file = File::from(rustix::fs::memfd_create("xattrs", MemfdFlags::CLOEXEC)?);
        file.write_all(&frames).and_then(|()| file.rewind())?;
        Ok(file)
    }
}
