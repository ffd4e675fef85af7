//! Carries out one call on a running sandbox's files.

use std::fs::{self, File};
use std::io::{self, BufRead, BufWriter, ErrorKind, Seek, SeekFrom, Write};

use std::path::Path;

use embercell_protocol::file_calls::{FileCall, FileProblem, FileReply};
use embercell_protocol::frame::CHUNK_BYTES;
use walkdir::WalkDir;

use super::paths::{make_parent, open_regular};
use super::replies::Replies;
use super::{replace, watch};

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
            let size = file.metadata()?.len();
            io::copy(&mut io::BufReader::with_capacity(CHUNK_BYTES, &file), replies)?;
            embercell_archive::check_not_shrunk(&file, size)
        }
        FileCall::Write { path, mode, attributes } => {
            replace::file(&path, mode, &attributes, input).and_then(|()| replies.describe(path))
        }
        FileCall::Pack { path } => pack(&path, replies),
        FileCall::Unpack { path } => {
            replace::from_archive(&path, input).and_then(|()| replies.describe(path))
        }
        FileCall::Watch { path, recursive } => {
            fs::read_dir(&path)?;
            watch::report_changes(path.as_ref(), recursive, replies)
        }
    }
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

fn pack(folder: &str, replies: &mut Replies) -> io::Result<()> {
    fs::read_dir(folder)?;
    // Once the archive has begun, a failure can only cut it short, and cannot report its cause.
    for found in WalkDir::new(folder) {
        let opened = found.map_err(io::Error::from).and_then(|found| match found.file_type().is_file() {
            true => open_regular(File::options().read(true), found.path())
                .map(drop)
                .map_err(|error| embercell_archive::naming(found.path(), &error)),
            false => Ok(()),
        });
        opened
            .or_else(|error| if error.kind() == ErrorKind::PermissionDenied { Err(error) } else { Ok(()) })?;
    }
    replies.describe(folder)?;
    embercell_archive::pack(folder.as_ref(), BufWriter::with_capacity(CHUNK_BYTES, replies), |_| {})?.flush()
}
