//! Keeps the last of the disk for the results of the tasks that were accepted.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use nix::fcntl::posix_fallocate;

use super::Error;
use crate::host::free_disk_mib;

/// It is given up when a result does not fit, so that the result can be stored all the same.
const RESERVE_MIB: u64 = 16;
/// With less, nothing new is accepted. It is more than the reserve frees.
const LEAST_FREE_MIB: u64 = 64;

pub struct Disk {
    state_dir: PathBuf,
    reserve: PathBuf,
}

impl Disk {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.to_owned(), reserve: state_dir.join("reserve") }
    }

    pub fn is_full(&self) -> bool {
        free_disk_mib(&self.state_dir) < LEAST_FREE_MIB
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.is_full() { Err(Error::DiskFull) } else { Ok(()) }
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
