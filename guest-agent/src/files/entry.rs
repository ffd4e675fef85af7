//! Describes files.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;
use std::{fs, io};

use embercell_protocol::file_calls::{Entry, EntryKind};

const ATTRIBUTE_BYTES: usize = 4096;

/// Maps user and group ids to names. glibc's own look-up cannot be linked statically.
pub struct Describer {
    users: BTreeMap<u32, String>,
    groups: BTreeMap<u32, String>,
}

impl Describer {
    pub fn new() -> Self {
        let [users, groups] = ["/etc/passwd", "/etc/group"].map(|path| {
            let account = |line: &str| {
                Some((line.split(':').nth(2)?.parse().ok()?, line.split(':').next()?.to_owned()))
            };
            fs::read_to_string(path).unwrap_or_default().lines().rev().filter_map(account).collect()
        });
        Self { users, groups }
    }

    pub fn describe(&self, path: &Path) -> io::Result<Entry> {
        let own = path.symlink_metadata()?;
        let link_target = own.is_symlink().then(|| fs::read_link(path)).transpose()?;
        let real = link_target.as_ref().and_then(|_| path.metadata().ok()).unwrap_or(own);
        let name = |names: &BTreeMap<u32, String>, id: u32| {
            names.get(&id).cloned().unwrap_or_else(|| id.to_string())
        };
        Ok(Entry {
            path: path.into(),
            kind: match real.file_type() {
                kind if kind.is_file() => EntryKind::File,
                kind if kind.is_dir() => EntryKind::Folder,
                _ => EntryKind::Other,
            },
            link_target: link_target.as_deref().map(Into::into),
            size: real.len(),
            mode: real.mode() & 0o7777,
            owner: name(&self.users, real.uid()),
            group: name(&self.groups, real.gid()),
            modified: real.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default(),
            attributes: attributes(path),
        })
    }
}

pub fn attributes(path: &Path) -> BTreeMap<String, String> {
    let mut names = [0; ATTRIBUTE_BYTES];
    let mut value = [0; ATTRIBUTE_BYTES];
    let length = rustix::fs::listxattr(path, &mut names[..]).unwrap_or(0);
    let read = |name: &[u8]| {
        let name = str::from_utf8(name).ok().filter(|name| name.starts_with("user."))?;
        let length = rustix::fs::getxattr(path, name, &mut value[..]).ok()?;
        Some((name.to_owned(), str::from_utf8(&value[..length]).ok()?.to_owned()))
    };
    names[..length].split(|byte| *byte == 0).filter_map(read).collect()
}
