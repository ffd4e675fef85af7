//! Writes the root as a tar archive, for a build. The host trusts it no more than any other.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use embercell_archive::ExactLength;
use embercell_protocol::message::Xattr;
use tar::{Builder, EntryType, Header};
use walkdir::{DirEntry, WalkDir};

use super::binary_stdout;
use crate::etc::{MOUNTS, OWN_FILES};

/// The kernel's limit, on a value and on a list of names.
const XATTR_BYTES: usize = 64 << 10;

/// The numbers of the device and of the inode.
pub type Inode = (u64, u64);

struct Exporter<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several.
    first_names: BTreeMap<Inode, Vec<u8>>,
    hidden_xattrs: BTreeMap<Inode, Vec<Xattr>>,
}

/// `hidden_xattrs` are those that files have though the kernel does not show them.
pub fn send(hidden_xattrs: BTreeMap<Inode, Vec<Xattr>>) -> Result<()> {
    let mut exporter =
        Exporter { archive: Builder::new(binary_stdout()?), first_names: BTreeMap::new(), hidden_xattrs };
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
        let inode = (metadata.dev(), metadata.ino());
        let first_name = (!metadata.is_dir() && metadata.nlink() > 1)
            .then(|| self.first_names.entry(inode).or_insert(name.into()).clone());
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
        let mut records = self.xattr_records(path, inode)?;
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

    fn xattr_records(&self, path: &Path, inode: Inode) -> io::Result<Vec<(String, Vec<u8>)>> {
        let mut xattrs: BTreeMap<_, _> =
            self.hidden_xattrs.get(&inode).into_iter().flatten().cloned().collect();
        let mut buffer = [MaybeUninit::uninit(); XATTR_BYTES];
        for name in xattr_names(path) {
            let (value, _) = rustix::fs::lgetxattr(path, name.as_slice(), &mut buffer)?;
            xattrs.insert(name, value.to_vec());
        }
        let record = |(name, value)| match String::from_utf8(name) {
            Ok(name) if !name.contains('=') => Ok((format!("SCHILY.xattr.{name}"), value)),
            _ => Err(io::Error::other("the name of an extended attribute is not UTF-8, or has a =")),
        };
        xattrs.into_iter().map(record).collect()
    }
}

/// For a file of the image, gVisor may answer with an error.
pub fn xattr_names(path: &Path) -> Vec<Vec<u8>> {
    let mut buffer = [MaybeUninit::uninit(); XATTR_BYTES];
    let Ok((names, _)) = rustix::fs::llistxattr(path, &mut buffer) else { return Vec::new() };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(Vec::from).collect()
}
