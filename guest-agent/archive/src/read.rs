//! Reads an archive, and refuses one that is broken or that the tar crate would misread.

use std::fs;
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path};

use tar::{Archive, Entry, EntryType};

use crate::error::naming;

/// A header has 100 bytes for a name, and some writers keep the last for a NUL.
const FULL_NAME_BYTES: usize = 99;

/// Fails where its input ends. The tar crate reads no further than the end marker.
pub struct FailsAtEnd<R>(R);

impl<R: Read> Read for FailsAtEnd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(invalid("the archive breaks off before its end")),
            length => Ok(length),
        }
    }
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

pub fn for_each_entry<R: Read, E: From<io::Error>>(
    input: R,
    mut visit: impl FnMut(Entry<'_, FailsAtEnd<R>>) -> Result<(), E>,
) -> Result<(), E> {
    Archive::new(FailsAtEnd(input)).entries()?.try_for_each(|entry| visit(checked(entry?)?))
}

/// Reads all of it, and writes nothing.
pub fn check(input: impl Read) -> io::Result<()> {
    for_each_entry(input, |_| Ok(()))
}

pub fn unpack(input: impl Read, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut archive = Archive::new(FailsAtEnd(input));
    let mut folders = Vec::new();
    for entry in archive.entries()? {
        let mut entry = checked(entry?)?;
        match entry.header().entry_type() {
            EntryType::Directory => folders.push(entry),
            // The tar crate would make empty files of them.
            EntryType::Fifo | EntryType::Char | EntryType::Block => {}
            _ => _ = entry.unpack_in(folder)?,
        }
    }
    // Last, and the deepest first, because a folder's mode may forbid writing in it.
    folders.sort_by(|one, other| other.path_bytes().cmp(&one.path_bytes()));
    folders.iter_mut().try_for_each(|entry| entry.unpack_in(folder).map(drop))
}

fn checked<R: Read>(mut entry: Entry<'_, R>) -> io::Result<Entry<'_, R>> {
    let why = if entry.path()?.components().any(|part| part == Component::ParentDir) {
        "it leaves the folder"
    } else if has_unread_name(&mut entry)? {
        "a newline in a name cannot be read from the PAX format; use the GNU format"
    } else if is_pax_sparse(&mut entry)? {
        "a sparse file cannot be read from the PAX format; use the GNU format"
    } else {
        return Ok(entry);
    };
    Err(naming(&entry.path()?, &invalid(why)))
}

fn is_pax_sparse(entry: &mut Entry<impl Read>) -> io::Result<bool> {
    let records = entry.pax_extensions()?;
    Ok(records.into_iter().flatten().flatten().any(|record| record.key_bytes().starts_with(b"GNU.sparse.")))
}

/// The tar crate drops a PAX record that has a newline in it, and takes the header's shortened name instead.
fn has_unread_name(entry: &mut Entry<impl Read>) -> io::Result<bool> {
    let header = entry.header();
    let names = [
        (Some(entry.path_bytes()), Some(header.path_bytes())),
        (entry.link_name_bytes(), header.link_name_bytes()),
    ];
    let may_be_shortened = names.into_iter().any(|(taken, in_header)| {
        taken == in_header && taken.is_some_and(|name| name.contains(&b'\n') || name.len() >= FULL_NAME_BYTES)
    });
    Ok(may_be_shortened
        && entry.pax_extensions()?.is_some_and(|mut records| records.any(|record| record.is_err())))
}
