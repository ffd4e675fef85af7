//! Keeps space on the host's disk for what was accepted: tasks' results, and sandboxes that are being saved.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use embercell_sys::host::{disk_for_sandboxes_mib, free_disk_mib};
use nix::fcntl::posix_fallocate;
use tokio::sync::watch;

use super::Error;

/// It is given up when a result does not fit, so that the result can be stored all the same.
const RESERVE_MIB: u64 = 16;
/// With less, nothing new is accepted. It is more than the reserve frees.
const LEAST_FREE_MIB: u64 = 64;

/// What a sandbox's own disk takes was set aside at its start, so writing there needs no more than this to be free.
const MOST_ASKED_FOR_GUEST_MIB: u64 = 256;

#[derive(Clone)]
pub struct Disk {
    state_dir: PathBuf,
    reserve: PathBuf,
    /// For the saves that are under way.
    reserved_mib: watch::Sender<u64>,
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
    pub fn new(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.to_owned(),
            reserve: state_dir.join("reserve"),
            reserved_mib: Default::default(),
        }
    }

    pub fn is_full(&self) -> bool {
        free_disk_mib(&self.state_dir) < LEAST_FREE_MIB
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.is_full() { Err(Error::DiskFull) } else { Ok(()) }
    }

    /// For a write to a sandbox's files. Not every file system keeps the promise of an allocation.
    pub fn check_room_for_guest(&self, bytes: u64) -> Result<(), Error> {
        let needed_mib = LEAST_FREE_MIB + (bytes >> 20).min(MOST_ASKED_FOR_GUEST_MIB);
        if free_disk_mib(&self.state_dir) < needed_mib { Err(Error::DiskFull) } else { Ok(()) }
    }

    pub fn for_sandboxes_mib(&self) -> u64 {
        disk_for_sandboxes_mib(&self.state_dir).saturating_sub(*self.reserved_mib.borrow())
    }

    /// It waits for other saves, each of which has a deadline, and fails only if there is no room without them.
    pub async fn reserve_for_saving(&self, mib: u64) -> Result<DiskReservation, Error> {
        let mut changes = self.reserved_mib.subscribe();
        loop {
            let (free_mib, mut others_mib) = (disk_for_sandboxes_mib(&self.state_dir), 0);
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

    /// Returns whether there was one.
    pub fn release_reserve(&self) -> bool {
        fs::remove_file(&self.reserve).is_ok()
    }

    /// What fails is tried again at the next call.
    pub fn keep_reserve(&self) {
        if !self.reserve.exists() && free_disk_mib(&self.state_dir) > LEAST_FREE_MIB + RESERVE_MIB {
            let allocate = |file: File| Ok(posix_fallocate(file, 0, (RESERVE_MIB << 20).cast_signed())?);
            if File::create(&self.reserve).and_then(allocate).is_err() {
                self.release_reserve();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn saves_that_do_not_fit_together_take_turns() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::new(folder.path());
        let most = disk.for_sandboxes_mib() / 4 * 3;
        let first = disk.reserve_for_saving(most).await.unwrap();
        assert!(disk.for_sandboxes_mib() < most);
        let mut second = Box::pin(disk.reserve_for_saving(most));
        assert!((&mut second).now_or_never().is_none());
        drop(first);
        drop(second.await.unwrap());
        assert!(matches!(disk.reserve_for_saving(4 * most).await, Err(Error::DiskFull)));
    }
}
