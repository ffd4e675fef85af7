//! Writes over a running sandbox's files. Nothing is changed before all of the new content has arrived.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{Access, XattrFlags, access};

use super::entry;
use super::paths::{make_parent, open_regular};
use super::staging::Staged;

/// The agent ends a helper with SIGTERM when its caller hangs up. From here on, the helper finishes first.
///
/// Returns a lock that all helpers share, so that a caller who tries again cannot mix its bytes with those of the
/// call that it gave up. The workload may hold a lock on the file itself for ever.
fn begin_writing() -> io::Result<File> {
    let lock = File::open("/proc/self/exe")?;
    lock.lock()?;
    SigSet::from(Signal::SIGTERM).thread_block()?;
    Ok(lock)
}

/// Writes in place, as `cp` does, so that the file keeps its mode, its owner and its links.
pub fn file(
    path: &str,
    mode: Option<u32>,
    attributes: &BTreeMap<String, String>,
    content: &mut impl BufRead,
) -> io::Result<()> {
    make_parent(path)?;
    let folder = Path::new(path).parent().unwrap_or("/".as_ref());
    // Checked first, so that a caller need not send all of the content to learn that it may not write.
    access(if Path::new(path).exists() { path.as_ref() } else { folder }, Access::WRITE_OK)?;
    let staged = Staged::receive(content, folder)?;

    let _lock = begin_writing()?;
    let is_new = fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let mut file = open_regular(File::options().write(true).create(true).mode(mode.unwrap_or(0o666)), path)?;
    let set_metadata = || {
        mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))?;
        entry::attributes(path.as_ref())
            .keys()
            .try_for_each(|stale| rustix::fs::fremovexattr(&file, stale))?;
        for (name, value) in attributes {
            rustix::fs::fsetxattr(&file, name, value.as_bytes(), XattrFlags::empty())?;
        }
        Ok(())
    };
    set_metadata()
        .and_then(|()| overwrite(&mut file, staged))
        .inspect_err(|_| _ = is_new.then(|| fs::remove_file(path)))
}

/// What lies beyond the old end is written first. Only that needs room, and it can be undone.
fn overwrite(file: &mut File, staged: Staged) -> io::Result<()> {
    let old_size = file.seek(SeekFrom::End(0))?;
    let new_size = staged.size;
    let (mut head, mut rest) = staged.split_at(old_size)?;
    io::copy(&mut rest, file).inspect_err(|_| _ = file.set_len(old_size))?;
    file.rewind()?;
    io::copy(&mut head, file)?;
    if new_size < old_size || new_size == 0 { file.set_len(new_size) } else { Ok(()) }
}

pub fn from_archive(folder: &str, content: &mut impl BufRead) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let staged = Staged::receive(content, folder.as_ref())?;
    staged.preview(|archive| embercell_archive::check(archive))?;
    let _lock = begin_writing()?;
    embercell_archive::unpack(staged.into_reader(), folder.as_ref())
}
