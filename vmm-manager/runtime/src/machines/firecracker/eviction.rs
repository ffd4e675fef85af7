//! Evicts the boot cache's stale entries, and then the least recently used until the rest fit the budget.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;

use std::path::Path;
use std::time::Duration;

use embercell_images::content_dir::ContentDir;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::names_in;

use super::cached::Manifest;
use crate::machines::checkpoint::bytes_on_disk;

/// Two uses that are further apart than this are not worth a checkpoint.
const MARK_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// An entry that is in use stays, and counts towards the budget. Does nothing while an entry is being made, since
/// eviction follows that anyway.
pub fn evict(content_dir: &ContentDir, fingerprint: &str, budget_bytes: u64) -> io::Result<()> {
    let Some(staging) = content_dir.try_stage()? else { return Ok(()) };
    let named =
        content_dir.names()?.into_iter().filter_map(|name| content_dir.get::<Manifest>(&name).ok().flatten());
    let current: BTreeSet<_> =
        named.filter(|entry| entry.manifest.fingerprint == fingerprint).map(|entry| entry.id).collect();

    let mut entries = Vec::new();
    for folder in content_dir.folders()? {
        let is_current = current.iter().any(|id| folder.ends_with(id));
        entries.push((is_current, folder.metadata()?.modified()?, bytes_on_disk(&folder)?, folder));
    }
    entries.sort();
    let mut total: u64 = entries.iter().map(|(_, _, bytes, _)| bytes).sum();
    let mut evicted = Vec::new();
    for (is_current, _, bytes, folder) in &entries {
        let handle = File::open(folder).at("open", folder)?;
        if (!is_current || total > budget_bytes) && handle.try_lock().is_ok() {
            total -= bytes;
            evicted.push((folder.as_path(), handle));
        }
    }
    staging.discard(evicted.iter().map(|(folder, _)| *folder))
}

pub fn forget_old_marks(folder: &Path) -> io::Result<()> {
    for mark in names_in(folder)?.iter().map(|name| folder.join(name)) {
        let made = unless_missing(mark.metadata().and_then(|mark| mark.modified()))?;
        if made.is_some_and(|made| made.elapsed().is_ok_and(|age| age > MARK_LIFETIME)) {
            unless_missing(fs::remove_file(&mark)).at("remove", &mark)?;
        }
    }
    Ok(())
}
