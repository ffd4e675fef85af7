//! Runs blocking work off the async threads, and locks a mutex.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::IoContext;

/// Runs file system work off the async threads.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs `work` off the async threads if `path` exists, and otherwise returns the default. Most tasks have no
/// files, so this saves them a switch of threads.
pub async fn blocking_if_exists<T: Default + Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if path.try_exists().at("find", &path)? { blocking(move || work(&path)).await } else { Ok(T::default()) }
}

/// Runs `work` on a new thread and waits for it. Use this for work that enters another namespace, after which
/// the thread cannot be reused.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| io::Error::other("a thread panicked"))?
    })
}

/// Locks a mutex and ignores poisoning, so that one task's panic does not spread to the others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
