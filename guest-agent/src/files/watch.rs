//! Reports the changes in a folder, until it is removed or the helper is killed.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use embercell_protocol::file_calls::{ChangeKind, FileReply};
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use walkdir::WalkDir;

use super::replies::Replies;
use super::staging;

const KINDS: [(Flags, ChangeKind); 6] = [
    (Flags::IN_CREATE, ChangeKind::Created),
    (Flags::IN_MOVED_TO, ChangeKind::Created),
    (Flags::IN_MODIFY, ChangeKind::Written),
    (Flags::IN_DELETE, ChangeKind::Removed),
    (Flags::IN_MOVED_FROM, ChangeKind::Renamed),
    (Flags::IN_ATTRIB, ChangeKind::AttributesChanged),
];

struct Watcher<'a> {
    root: &'a Path,
    recursive: bool,
    inotify: Inotify,
    folders: BTreeMap<WatchDescriptor, PathBuf>,
    replies: &'a mut Replies,
}

pub fn report_changes(root: &Path, recursive: bool, replies: &mut Replies) -> io::Result<()> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
    let mut watcher = Watcher { root, recursive, inotify, folders: BTreeMap::new(), replies };
    watcher.add(root, false)?;
    watcher.replies.describe(root)?;
    while !watcher.folders.is_empty() {
        watcher.replies.flush()?;
        watcher.inotify.read_events()?.into_iter().try_for_each(|event| watcher.take(event))?;
    }
    Ok(())
}

impl Watcher<'_> {
    /// A new folder may have been filled before it is watched, so what is in it is reported as created.
    fn add(&mut self, folder: &Path, is_new: bool) -> io::Result<()> {
        let wanted = KINDS.iter().fold(Flags::IN_ONLYDIR, |all, (flag, _)| all | *flag);
        let mut unwatched = vec![folder.to_owned()];
        let recursive = self.recursive;
        while let Some(folder) = unwatched.pop() {
            match self.inotify.add_watch(&folder, wanted) {
                Ok(descriptor) => _ = self.folders.insert(descriptor, folder.clone()),
                Err(Errno::ENOSPC) => return Err(io::Error::other("it has too many folders to watch")),
                Err(_) if folder != self.root => continue,
                Err(error) => return Err(error.into()),
            }
            for found in
                WalkDir::new(folder).min_depth(1).max_depth(1).into_iter().take_while(|_| recursive).flatten()
            {
                if is_new {
                    self.report(ChangeKind::Created, found.path())?;
                }
                unwatched.extend(found.file_type().is_dir().then(|| found.into_path()));
            }
        }
        Ok(())
    }

    fn take(&mut self, InotifyEvent { wd, mask, name, .. }: InotifyEvent) -> io::Result<()> {
        if mask.contains(Flags::IN_Q_OVERFLOW) {
            return Err(io::Error::other("changes came faster than they were read, and some are lost"));
        }
        if mask.contains(Flags::IN_IGNORED) {
            self.folders.remove(&wd);
        }
        let kind = KINDS.iter().find(|(flag, _)| mask.contains(*flag));
        let (Some(folder), Some(name), Some((_, kind))) = (self.folders.get(&wd), name, kind) else {
            return Ok(());
        };
        if staging::is_temporary(&name) {
            return Ok(());
        }
        let path = folder.join(name);
        self.report(*kind, &path)?;
        match kind {
            _ if !self.recursive || !mask.contains(Flags::IN_ISDIR) => {}
            ChangeKind::Created => self.add(&path, true)?,
            ChangeKind::Renamed => {
                for (descriptor, _) in self.folders.extract_if(.., |_, folder| folder.starts_with(&path)) {
                    let _ = self.inotify.rm_watch(descriptor);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn report(&mut self, kind: ChangeKind, path: &Path) -> io::Result<()> {
        let is_there = !matches!(kind, ChangeKind::Removed | ChangeKind::Renamed);
        let entry = is_there.then(|| self.replies.describer.describe(path).ok()).flatten();
        let name = path.strip_prefix(self.root).unwrap_or(path).into();
        self.replies.send(&FileReply::Change { kind, name, entry })
    }
}
