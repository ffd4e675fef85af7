//! Carries out one call on a running sandbox's files.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use embercell_protocol::file_calls::{FileCall, FileProblem, FileReply};
use embercell_protocol::frame::CHUNK_BYTES;
use walkdir::WalkDir;

use super::replies::Replies;
use super::{entry, watch, write};

pub fn carry_out(call: FileCall, input: &mut impl BufRead) -> io::Result<()> {
    let mut replies = Replies::open()?;
    let last = dispatch(call, input, &mut replies).map_or_else(explain, |()| FileReply::Done);
    replies.send(&last).and_then(|()| replies.flush())
}

fn explain(error: io::Error) -> FileReply {
    let problem = match error.kind() {
        ErrorKind::NotFound => FileProblem::NotFound,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => FileProblem::Denied,
        ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => FileProblem::Exists,
        ErrorKind::IsADirectory | ErrorKind::NotADirectory => FileProblem::WrongKind,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => FileProblem::DiskFull,
        _ => FileProblem::Other,
    };
    FileReply::Failed(problem, format!("{:#}", anyhow::Error::new(error)))
}

fn dispatch(call: FileCall, input: &mut impl BufRead, replies: &mut Replies) -> io::Result<()> {
    match call {
        FileCall::Describe { path } => replies.describe(path).map_err(|error| match error.kind() {
            ErrorKind::NotADirectory => ErrorKind::NotFound.into(),
            _ => error,
        }),
        FileCall::List { path, depth } => list(&path, depth, replies),
        FileCall::MakeFolder { path } => {
            make_parent(&path)?;
            match fs::create_dir(&path) {
                Err(_) if Path::new(&path).is_file() => Err(ErrorKind::NotADirectory.into()),
                made => made.and_then(|()| replies.describe(path)),
            }
        }
        FileCall::Move { from, to } => {
            fs::symlink_metadata(&from).and_then(|_| make_parent(&to))?;
            fs::rename(from, &to).and_then(|()| replies.describe(to))
        }
        FileCall::Remove { path, recursive } => match fs::symlink_metadata(&path)?.is_dir() {
            true if recursive => fs::remove_dir_all(path),
            true => fs::remove_dir(path),
            false => fs::remove_file(path),
        },
        FileCall::Read { path, offset } => {
            let mut file = open_regular(File::options().read(true), &path)?;
            file.seek(SeekFrom::Start(offset))?;
            replies.describe(path)?;
            io::copy(&mut io::BufReader::with_capacity(CHUNK_BYTES, file), replies).map(drop)
        }
        FileCall::Write { path, mode, attributes } => {
            store(&path, mode, &attributes, input).and_then(|()| replies.describe(path))
        }
        FileCall::Pack { path } => pack(&path, replies),
        FileCall::Unpack { path } => write::unpack(&path, input).and_then(|()| replies.describe(path)),
        FileCall::Watch { path, recursive } => {
            fs::read_dir(&path)?;
            watch::report_changes(path.as_ref(), recursive, replies)
        }
    }
}

fn make_parent(path: &str) -> io::Result<()> {
    let made = Path::new(path).parent().map_or(Ok(()), fs::create_dir_all);
    made.map_err(|error| {
        if error.kind() == ErrorKind::AlreadyExists { ErrorKind::NotADirectory.into() } else { error }
    })
}

/// A pipe or a device could hold the caller for ever.
fn open_regular(options: &mut fs::OpenOptions, path: &str) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::new(ErrorKind::IsADirectory, "it is not a regular file")),
    }
}

/// In place, as `cp` does, so that links and watchers see the same file.
fn store(
    path: &str,
    mode: Option<u32>,
    attributes: &BTreeMap<String, String>,
    content: &mut impl BufRead,
) -> io::Result<()> {
    // The old content stays if none of the new arrives.
    content.fill_buf()?;
    make_parent(path)?;
    let mut file = open_regular(
        File::options().write(true).create(true).truncate(true).mode(mode.unwrap_or(0o666)),
        path,
    )?;
    mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
    entry::attributes(path.as_ref()).keys().try_for_each(|stale| rustix::fs::fremovexattr(&file, stale))?;
    for (name, value) in attributes {
        rustix::fs::fsetxattr(&file, name, value.as_bytes(), rustix::fs::XattrFlags::empty())?;
    }
    io::copy(content, &mut file).map(drop)
}

fn list(folder: &str, depth: u32, replies: &mut Replies) -> io::Result<()> {
    fs::read_dir(folder)?;
    // What vanishes meanwhile is left out, as is the inside of a folder that the user may not read.
    for found in
        WalkDir::new(folder).min_depth(1).max_depth(depth as usize).sort_by_file_name().into_iter().flatten()
    {
        if let Ok(entry) = replies.describer.describe(found.path()) {
            replies.send(&FileReply::Entry(entry))?;
        }
    }
    Ok(())
}

fn naming(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn pack(folder: &str, replies: &mut Replies) -> io::Result<()> {
    fs::read_dir(folder)?;
    // Once the archive has begun, a failure can only break it off, with no word of the cause.
    for found in WalkDir::new(folder) {
        let found = found?;
        if found.file_type().is_file() {
            fs::File::open(found.path()).map_err(|error| naming(found.path(), &error))?;
        }
    }
    replies.describe(folder)?;
    let mut archive = tar::Builder::new(BufWriter::with_capacity(CHUNK_BYTES, replies));
    archive.follow_symlinks(false);
    for found in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let found = found?;
        let (path, kind) = (found.path(), found.file_type());
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            let added =
                archive.append_path_with_name(path, path.strip_prefix(folder).map_err(io::Error::other)?);
            added.map_err(|error| naming(path, &error))?;
        }
    }
    archive.into_inner()?.flush()
}
