//! Sends the files that a task's artifact patterns select.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use embercell_archive::check_not_shrunk;
use embercell_protocol::file_name::FileName;
use embercell_protocol::files::{Omission, Outgoing, Selection};
use embercell_protocol::frame::{self, CHUNK_BYTES};
use embercell_protocol::pattern::Pattern;
use walkdir::WalkDir;

pub fn send(selection: &Selection, output: impl Write) -> Result<()> {
    let mut sender = Sender {
        output,
        seen: BTreeSet::new(),
        files_left: selection.max_files,
        bytes_left: selection.max_bytes,
    };
    for pattern in &selection.patterns {
        sender.search(pattern)?;
    }
    Ok(sender.output.flush()?)
}

struct Sender<W> {
    output: W,
    /// The paths already handled, because patterns may overlap.
    seen: BTreeSet<PathBuf>,
    files_left: u32,
    bytes_left: u64,
}

fn relative(path: &Path) -> &Path {
    path.strip_prefix(".").unwrap_or(path)
}

fn name_of(path: &Path) -> String {
    FileName::from(relative(path)).to_string()
}

/// Replaces each byte sequence that is not UTF-8 with one character, as a pattern's `?` expects.
fn text_to_match(path: &Path) -> Cow<'_, str> {
    relative(path).to_string_lossy()
}

impl<W: Write> Sender<W> {
    fn search(&mut self, text: &str) -> Result<()> {
        let pattern = Pattern::parse(text)?;
        let entries = WalkDir::new(pattern.root()).sort_by_file_name().into_iter();
        let mut found = false;
        for entry in entries
            .filter_entry(|entry| entry.depth() == 0 || pattern.reaches_into(&text_to_match(entry.path())))
        {
            match entry {
                // The root is the one link to a folder that the search follows.
                Ok(entry) if entry.file_type().is_dir() || (entry.depth() == 0 && entry.path().is_dir()) => {}
                Ok(entry) => {
                    let name = name_of(entry.path());
                    if !pattern.selects(&text_to_match(entry.path())) {
                        continue;
                    }
                    found = true;
                    if self.seen.contains(relative(entry.path())) {
                        continue;
                    }
                    // One entry stands for all the rest, which may be millions.
                    if self.files_left == 0 {
                        return self.omit(text, Omission::TooMany);
                    }
                    self.files_left -= 1;
                    if let Err(reason) = self.send_file(entry.path(), &name)? {
                        self.omit(&name, reason)?;
                    }
                    self.seen.insert(relative(entry.path()).to_owned());
                }
                Err(error)
                    if error.io_error().is_some_and(|error| reason_for(error) == Omission::NotFound) => {}
                Err(error) => {
                    found = true;
                    self.omit(&error.path().map_or(text.to_owned(), name_of), Omission::Unreadable)?;
                }
            }
        }
        if found { Ok(()) } else { self.omit(text, Omission::NotFound) }
    }

    /// The outer error ends the transfer. The inner one concerns this file alone.
    fn send_file(&mut self, path: &Path, name: &str) -> Result<Result<(), Omission>> {
        let (mut file, metadata) = match self.open(path) {
            Ok(opened) => opened,
            Err(reason) => return Ok(Err(reason)),
        };
        self.emit(&Outgoing::Begin { path: name.to_owned(), mode: metadata.mode() })?;
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            match (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk) {
                Err(_) => return Ok(Err(Omission::Unreadable)),
                Ok(0) if check_not_shrunk(&file, metadata.len()).is_err() => {
                    return Ok(Err(Omission::Unreadable));
                }
                Ok(0) => return self.emit(&Outgoing::Complete).map(Ok),
                // Files under /proc are longer than they say.
                Ok(length) if length as u64 > self.bytes_left => return Ok(Err(Omission::TooLarge)),
                Ok(length) => self.bytes_left -= length as u64,
            }
            self.emit(&Outgoing::Chunk(chunk.into()))?;
        }
    }

    fn open(&self, path: &Path) -> Result<(File, Metadata), Omission> {
        path.to_str().ok_or(Omission::InvalidName)?;
        let metadata = path.metadata().map_err(|error| reason_for(&error))?;
        if !metadata.is_file() {
            return Err(Omission::NotAFile);
        }
        if metadata.len() > self.bytes_left {
            return Err(Omission::TooLarge);
        }
        // Even a regular file can block a reader, under /proc or under a lease.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        Ok((file.map_err(|error| reason_for(&error))?, metadata))
    }

    fn omit(&mut self, path: &str, reason: Omission) -> Result<()> {
        self.emit(&Outgoing::Omitted { path: path.to_owned(), reason })
    }

    fn emit(&mut self, record: &Outgoing) -> Result<()> {
        let mut bytes = Vec::new();
        frame::encode(record, &mut bytes)?;
        Ok(self.output.write_all(&bytes)?)
    }
}

fn reason_for(error: &io::Error) -> Omission {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Omission::NotFound,
        _ => Omission::Unreadable,
    }
}
