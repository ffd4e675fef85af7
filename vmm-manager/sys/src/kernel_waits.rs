//! Waits for the kernel to report that a file has changed, appeared or become readable.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[allow(unsafe_code)]
fn register(file: impl AsFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(file.as_fd().try_clone_to_owned()?, interest) }?)
}

/// Waits until `handle` is readable. A pidfd becomes readable when its process has ended.
pub async fn until_readable(handle: impl AsFd) -> io::Result<()> {
    register(handle, Interest::READABLE)?.readable().await.map(drop)
}

/// Returns once a cgroup's events file has `line` in it.
pub async fn until_line(path: &Path, line: &str) -> io::Result<()> {
    until_content(path, |text| text.lines().any(|found| found == line)).await
}

/// Waits until `is_awaited` accepts the content of a cgroup's events file. It is called at once, and again
/// after each change.
pub async fn until_content(path: &Path, is_awaited: impl Fn(&str) -> bool) -> io::Result<()> {
    let file = File::open(path)?;
    let changes = register(&file, Interest::PRIORITY)?;
    let mut text = [0; 256];
    loop {
        let length = file.read_at(&mut text, 0)?;
        if is_awaited(&String::from_utf8_lossy(&text[..length])) {
            return Ok(());
        }
        changes.ready(Interest::PRIORITY).await?.clear_ready();
    }
}

/// Returns once `folder` has an entry called `name`.
pub async fn until_created(folder: &Path, name: &str) -> io::Result<()> {
    let exists = || folder.join(name).symlink_metadata().is_ok();
    if exists() {
        return Ok(());
    }
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(folder, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO)?;
    let changes = register(&inotify, Interest::READABLE)?;
    while !exists() {
        changes.readable().await?.clear_ready();
        while inotify.read_events().is_ok() {
            tokio::task::coop::consume_budget().await;
        }
    }
    // Closing an inotify instance waits out a kernel grace period, which takes milliseconds.
    drop(changes);
    tokio::task::spawn_blocking(move || drop(inotify));
    Ok(())
}
