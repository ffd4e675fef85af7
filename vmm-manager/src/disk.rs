//! Keeps space on the host's disk for what was accepted: tasks' results, and sandboxes that are being saved.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embercell_sys::host;
use embercell_sys::threads::blocking;
use futures_util::{Stream, StreamExt};
use nix::fcntl::posix_fallocate;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::error::Error;

/// A file of this size is deleted when a result does not fit, so that the result can be stored all the same.
const RESERVE_MIB: u64 = 16;
/// With less free, nothing new is accepted. It is more than deleting the reserve frees.
const LEAST_FREE_MIB: u64 = 64;
/// A sandbox's disk was allocated at its start, so a write to it needs at most this much to be free.
const MOST_ASKED_FOR_GUEST_MIB: u64 = 256;

/// Nothing signals that a full disk has space again, or that a database is back.
const STORE_RETRY: Duration = Duration::from_secs(2);

/// `statvfs` can block, so the methods that are not async answer from the last measurement.
#[derive(Clone)]
pub struct Disk {
    state_dir: PathBuf,
    space: Arc<Space>,
    /// By the saves that are under way.
    reserved_mib: watch::Sender<u64>,
}

#[derive(Default)]
struct Space {
    free_mib: AtomicU64,
    for_sandboxes_mib: AtomicU64,
}

/// Keep it until the files are written.
pub struct DiskReservation {
    mib: u64,
    all_mib: watch::Sender<u64>,
}

impl Drop for DiskReservation {
    fn drop(&mut self) {
        self.all_mib.send_modify(|all| *all -= self.mib);
    }
}

impl Disk {
    pub async fn open(state_dir: &Path) -> Self {
        let disk =
            Self { state_dir: state_dir.to_owned(), space: Arc::default(), reserved_mib: Default::default() };
        disk.measure().await;
        disk
    }

    pub async fn measure(&self) {
        let (state_dir, space) = (self.state_dir.clone(), Arc::clone(&self.space));
        let measure = move || {
            space.free_mib.store(host::free_disk_mib(&state_dir), Relaxed);
            space.for_sandboxes_mib.store(host::disk_for_sandboxes_mib(&state_dir), Relaxed);
        };
        let _ = tokio::task::spawn_blocking(measure).await;
    }

    /// Passes `body` on, and measures before each piece of it.
    pub fn measuring<S: Stream>(&self, body: S) -> impl Stream<Item = S::Item> {
        body.then(move |piece| async move {
            self.measure().await;
            piece
        })
    }

    pub fn free_mib(&self) -> u64 {
        self.space.free_mib.load(Relaxed)
    }

    pub fn for_sandboxes_mib(&self) -> u64 {
        self.space.for_sandboxes_mib.load(Relaxed).saturating_sub(*self.reserved_mib.borrow())
    }

    pub async fn is_full(&self) -> bool {
        self.check().await.is_err()
    }

    pub async fn check(&self) -> Result<(), Error> {
        self.measure().await;
        self.check_last_measurement()
    }

    pub fn check_last_measurement(&self) -> Result<(), Error> {
        self.check_space_for_guest(0)
    }

    /// For a write to a sandbox's files. Not every file system keeps the promise of an allocation.
    pub fn check_space_for_guest(&self, bytes: u64) -> Result<(), Error> {
        let needed_mib = LEAST_FREE_MIB + (bytes >> 20).min(MOST_ASKED_FOR_GUEST_MIB);
        if self.free_mib() < needed_mib { Err(Error::DiskFull) } else { Ok(()) }
    }

    /// Waits for other saves, each of which has a deadline, and fails only if there is no space without them.
    pub async fn reserve_for_saving(&self, mib: u64) -> Result<DiskReservation, Error> {
        let mut changes = self.reserved_mib.subscribe();
        loop {
            self.measure().await;
            let free_mib = self.space.for_sandboxes_mib.load(Relaxed);
            let mut others_mib = 0;
            let is_reserved = self.reserved_mib.send_if_modified(|all| {
                others_mib = *all;
                let fits = *all + mib < free_mib;
                *all += if fits { mib } else { 0 };
                fits
            });
            match others_mib {
                _ if is_reserved => return Ok(DiskReservation { mib, all_mib: self.reserved_mib.clone() }),
                0 => return Err(Error::DiskFull),
                _ => drop(changes.wait_for(|all| *all < others_mib).await),
            }
        }
    }

    /// For what has happened, and so must get on record. Returns nothing if the daemon stops first.
    pub async fn retry_until_stored<T, Storing: Future<Output = Result<T, Error>>>(
        &self,
        what: &str,
        stopping: &CancellationToken,
        store: impl Fn() -> Storing,
    ) -> Option<T> {
        loop {
            match store().await {
                Ok(outcome) => return Some(outcome),
                Err(Error::ShuttingDown) => return None,
                Err(Error::DiskFull) if self.release_reserve().await => continue,
                Err(error @ Error::Outage(_)) => tracing::warn!(%error, "cannot yet store {what}"),
                Err(error) => tracing::error!(%error, "cannot store {what}"),
            }
            stopping.run_until_cancelled(tokio::time::sleep(STORE_RETRY)).await?;
        }
    }

    /// Returns whether there was a reserve to delete.
    pub async fn release_reserve(&self) -> bool {
        tokio::fs::remove_file(self.state_dir.join("reserve")).await.is_ok()
    }

    /// Makes the reserve if it is missing and there is space. What fails is tried again at the next call.
    pub async fn keep_reserve(&self) {
        let path = self.state_dir.join("reserve");
        if !path.exists() && self.free_mib() > LEAST_FREE_MIB + RESERVE_MIB {
            let allocate =
                move || Ok(posix_fallocate(File::create(path)?, 0, (RESERVE_MIB << 20).cast_signed())?);
            if blocking(allocate).await.is_err() {
                self.release_reserve().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[tokio::test]
    async fn saves_that_do_not_fit_together_take_turns() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path()).await;
        let most = disk.for_sandboxes_mib() / 4 * 3;
        let first = disk.reserve_for_saving(most).await.unwrap();
        assert!(disk.for_sandboxes_mib() < most);
        let mut second = Box::pin(disk.reserve_for_saving(most));
        assert!(tokio::time::timeout(Duration::from_millis(50), &mut second).await.is_err());
        drop(first);
        drop(second.await.unwrap());
        assert!(matches!(disk.reserve_for_saving(4 * most).await, Err(Error::DiskFull)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_record_gets_the_reserve_at_once_and_is_then_retried_until_the_daemon_stops() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path()).await;
        disk.keep_reserve().await;
        let stopping = CancellationToken::new();
        let began = tokio::time::Instant::now();

        let needs_reserve =
            || async { if folder.path().join("reserve").exists() { Err(Error::DiskFull) } else { Ok(1) } };
        assert!(needs_reserve().await.is_err());
        assert_eq!(disk.retry_until_stored("it", &stopping, needs_reserve).await, Some(1));
        assert_eq!(began.elapsed(), Duration::ZERO);

        let needs_time =
            || async { if began.elapsed() < 3 * STORE_RETRY { Err(Error::DiskFull) } else { Ok(2) } };
        assert_eq!(disk.retry_until_stored("it", &stopping, needs_time).await, Some(2));

        stopping.cancel();
        assert_eq!(
            disk.retry_until_stored("it", &stopping, || async { Err::<u8, _>(Error::DiskFull) }).await,
            None
        );
    }
}
