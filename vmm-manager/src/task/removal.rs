//! Takes Embercell off a host. Only what it knows as its own goes, whatever else the folders hold.

use std::io;
use std::path::{Path, PathBuf};

use embercell_images::error::{Doing, unless_missing};

use super::StartError;
use super::state_lock::StateLock;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::host;
use crate::runtime::Sites;
use crate::util::names_in;

/// The lock is last, so that no server starts on what is half gone.
const IN_STATE_DIR: [&str; 17] = [
    "embercell.db",
    "embercell.db-shm",
    "embercell.db-wal",
    "secrets.key",
    "receipts.key",
    "reserve",
    "tasks",
    "inputs",
    "uploads",
    "long-lived",
    "images",
    "snapshots",
    "agents",
    "sandboxes",
    "local",
    "bench",
    "lock",
];
const IN_ASSETS_DIR: [&str; 5] = ["firecracker", "gvisor", "kernels", "images", "setup.log"];

/// While it lives, no server or local command can use the `state_dir`.
pub struct Vacated<'a> {
    config: &'a Config,
    _locks: Vec<StateLock>,
}

/// With those that `run --local` and `bench` have inside it.
fn state_dirs_in(state_dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for outer in [state_dir.to_owned(), state_dir.join("bench")].into_iter().filter(|outer| outer.is_dir()) {
        let local = outer.join("local");
        found.extend([outer].into_iter().chain(names_in(&local)?.iter().map(|name| local.join(name))));
    }
    Ok(found)
}

impl<'a> Vacated<'a> {
    /// Ends the sandboxes that a stopped server left running. It is refused while a server runs.
    pub async fn end_sandboxes(config: &'a Config) -> Result<Self, StartError> {
        host::check_root()?;
        let (state_dirs, mut locks) = (state_dirs_in(&config.state_dir)?, Vec::new());
        for state_dir in &state_dirs {
            locks.push(StateLock::take(state_dir)?.ok_or_else(|| StartError::InUse(state_dir.clone()))?);
        }
        // A host that has no cgroups for them has never had a sandbox.
        if let Ok(cgroups) = host::cgroup_version() {
            for state_dir in &state_dirs {
                Sites::clear(state_dir, cgroups).await?;
            }
        }
        Ok(Self { config, _locks: locks })
    }

    /// Returns what the two folders hold that is not Embercell's.
    pub fn erase(self) -> io::Result<Vec<PathBuf>> {
        let Config { state_dir, assets_dir, .. } = self.config;
        if Catalog::new(assets_dir).depot.is_in_use()? {
            let why = format!("a server with another state_dir is using {}", assets_dir.display());
            return Err(io::Error::other(why));
        }
        let folders = [(assets_dir, &IN_ASSETS_DIR[..]), (state_dir, &IN_STATE_DIR[..])];
        for (folder, names) in folders {
            names.iter().try_for_each(|name| remove(&folder.join(name)))?;
        }
        let mut left = Vec::new();
        // One may lie inside the other.
        for folder in [assets_dir, state_dir, assets_dir] {
            let _ = std::fs::remove_dir(folder);
        }
        for (folder, _) in folders {
            left.extend(names_in(folder)?.iter().map(|name| folder.join(name)));
        }
        Ok(left)
    }
}

/// Of a link, only the link.
fn remove(path: &Path) -> io::Result<()> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    let removed = if is_folder { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) };
    unless_missing(removed).map(drop).at("remove", path)
}
