//! Writes the root as a tar archive, for a build. The host trusts it no more than any other.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use embercell_archive::ExactLength;
use tar::{Builder, EntryType, Header};
use walkdir::WalkDir;

use super::stdout::binary_stdout;
use crate::etc::is_machines_own;
use crate::special_files::{HiddenXattrs, Inode, inode_of, visible_xattrs};

struct Exporter<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several.
    first_names: BTreeMap<Inode, Vec<u8>>,
    hidden_xattrs: BTreeMap<Inode, HiddenXattrs>,
}

pub fn send(hidden_xattrs: BTreeMap<Inode, HiddenXattrs>) -> Result<()> {
    let mut exporter =
        Exporter { archive: Builder::new(binary_stdout()?), first_names: BTreeMap::new(), hidden_xattrs };
    for entry in
        WalkDir::new("/").sort_by_file_name().into_iter().filter_entry(|entry| !is_machines_own(entry.path()))
    {
        let path = entry?.into_path();
        exporter.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(exporter.archive.into_inner()?.flush()?)
}

impl<W: Write> Exporter<W> {
    fn add(&mut self, path: &Path) -> io::Result<()> {
        let metadata = path.symlink_metadata()?;
        let name = path.as_os_str().as_bytes();
        let first_name = (!metadata.is_dir() && metadata.nlink() > 1)
            .then(|| self.first_names.entry(inode_of(&metadata)).or_insert(name.into()).clone());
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
        let mut records = self.xattr_records(path, &metadata)?;
        records.push(("path".into(), name.into()));
        records.extend((!target.is_empty()).then(|| ("linkpath".into(), target)));
        self.archive
            .append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), value.as_slice())))?;

        let mut header = Header::new_ustar();
        let size = if kind.is_file() { metadata.len() } else { 0 };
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

    fn xattr_records(&self, path: &Path, metadata: &Metadata) -> io::Result<Vec<(String, Vec<u8>)>> {
        let hidden = self.hidden_xattrs.get(&inode_of(metadata));
        let mut xattrs =
            hidden.map(|hidden| hidden.after_build(path, metadata)).transpose()?.unwrap_or_default();
        xattrs.extend(visible_xattrs(path)?);
        let record = |(name, value)| match String::from_utf8(name) {
            Ok(name) if !name.contains('=') => Ok((format!("SCHILY.xattr.{name}"), value)),
            _ => Err(io::Error::other("the name of an extended attribute is not UTF-8, or has a =")),
        };
        xattrs.into_iter().map(record).collect()
    }
}
