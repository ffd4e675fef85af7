//! Writes the root as a tar archive, for a build. The host trusts it no more than any other.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use embercell_archive::ExactLength;
use tar::{Builder, EntryType, Header};
use walkdir::{DirEntry, WalkDir};

use super::binary_stdout;
use crate::etc::{MOUNTS, OWN_FILES};

/// The kernel's limit, on a value and on a list of names.
const XATTR_BYTES: usize = 64 << 10;

struct Exporter<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several.
    first_names: BTreeMap<(u64, u64), Vec<u8>>,
    buffers: [Vec<u8>; 2],
}

pub fn send() -> Result<()> {
    let buffers = [(); 2].map(|()| vec![0; XATTR_BYTES]);
    let mut exporter =
        Exporter { archive: Builder::new(binary_stdout()?), first_names: BTreeMap::new(), buffers };
    let is_kept =
        |entry: &DirEntry| !MOUNTS.iter().chain(&OWN_FILES).any(|path| entry.path() == Path::new(path));
    for entry in WalkDir::new("/").sort_by_file_name().into_iter().filter_entry(is_kept) {
        let path = entry?.into_path();
        exporter.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(exporter.archive.into_inner()?.flush()?)
}

impl<W: Write> Exporter<W> {
    fn add(&mut self, path: &Path) -> io::Result<()> {
        let (metadata, name) = (path.symlink_metadata()?, path.as_os_str().as_bytes());
        let first_name = (!metadata.is_dir() && metadata.nlink() > 1)
            .then(|| self.first_names.entry((metadata.dev(), metadata.ino())).or_insert(name.into()).clone());
        let (kind, target) = match (metadata.file_type(), first_name.filter(|first| first != name)) {
            (kind, _) if kind.is_socket() || kind.is_block_device() || kind.is_char_device() => return Ok(()),
            (_, Some(first)) => (EntryType::Link, first),
            (kind, _) if kind.is_symlink() => {
                (EntryType::Symlink, fs::read_link(path)?.into_os_string().into_vec())
            }
            (kind, _) if kind.is_dir() => (EntryType::Directory, Vec::new()),
            (kind, _) if kind.is_fifo() => (EntryType::Fifo, Vec::new()),
            _ => (EntryType::Regular, Vec::new()),
        };
        // In PAX records, a name of any length passes exactly as it is.
        let mut records = self.xattrs(path);
        records.push(("path".into(), name.into()));
        records.extend((!target.is_empty()).then(|| ("linkpath".into(), target)));
        self.archive
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;

        let (mut header, size) = (Header::new_ustar(), if kind.is_file() { metadata.len() } else { 0 });
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        header.set_cksum();
        match size {
            0 => self.archive.append(&header, io::empty()),
            _ => self.archive.append(&header, ExactLength::new(File::open(path)?, size)),
        }
    }

    /// gVisor has only those that the build has set, and may answer with an error.
    fn xattrs(&mut self, path: &Path) -> Vec<(String, Vec<u8>)> {
        let [names, value] = &mut self.buffers;
        let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or(0);
        let read = |name: &[u8]| {
            let name = str::from_utf8(name).ok().filter(|name| !name.is_empty())?;
            let length = rustix::fs::lgetxattr(path, name, &mut value[..]).ok()?;
            Some((format!("SCHILY.xattr.{name}"), value[..length].to_vec()))
        };
        names[..length].split(|byte| *byte == 0).filter_map(read).collect()
    }
}
