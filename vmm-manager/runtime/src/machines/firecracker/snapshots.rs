//! Finds the snapshot for a blueprint, and takes it if there is none that is sound.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use embercell_images::content_dir::ContentDir;
use embercell_sys::files::make_private_folder;
use embercell_sys::host;
use embercell_sys::threads::{blocking, lock};
use embercell_types::digest;

use super::snapshot::{Snapshot, Stamp};
use super::{Blueprint, Parts, boot, collection};
use crate::machines::ExpectedUse;

/// Raise it when a change to how snapshots are taken makes older ones unfit.
const LAYOUT: u32 = 1;

/// The host may drop a snapshot from its cache, and asking for one that is there still costs a walk over it.
const PREFETCH_EVERY: Duration = Duration::from_secs(30);

/// For this long after a snapshot could not be taken, tasks boot without one.
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Snapshots {
    parts: Arc<Parts>,
    /// Has an empty file for each key that was asked for lately and had no snapshot.
    seen: PathBuf,
    content_dir: ContentDir,
    budget_bytes: u64,
    /// A hash of all that every snapshot depends on.
    foundation: String,
    /// By the snapshot's id.
    verdicts: Mutex<BTreeMap<String, Verdict>>,
    /// So that those who ask together have a snapshot read once.
    reading: Mutex<()>,
    /// By key.
    failures: Mutex<BTreeMap<String, Instant>>,
    /// The shelf has a lock too, but waiting for that one holds a thread.
    taking: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
enum Verdict {
    Sound { stamp: Stamp, read_at: Instant },
    Unfit,
}

impl Snapshots {
    pub(super) fn new(folder: &Path, budget_bytes: u64, parts: Arc<Parts>) -> Arc<Self> {
        let (release, kernel, agent) = (parts.release.id(), parts.kernel.id(), digest::of_bytes(parts.agent));
        let foundation =
            format!("{LAYOUT} {} {release} {kernel} {agent} {}", boot::ARGUMENTS, host::fingerprint());
        Arc::new(Self {
            parts,
            seen: folder.join("seen"),
            content_dir: ContentDir::new(folder.to_owned()),
            budget_bytes,
            foundation: digest::of_bytes(foundation),
            verdicts: Mutex::default(),
            reading: Mutex::default(),
            failures: Mutex::default(),
            taking: tokio::sync::Mutex::default(),
        })
    }

    /// Unless more uses are known to follow, it is absent for the first, and where it cannot be taken.
    pub(super) async fn obtain(
        self: &Arc<Self>,
        blueprint: &Blueprint,
        expected_use: ExpectedUse,
    ) -> io::Result<Option<Snapshot>> {
        let Blueprint { image, size, disk_rate } = blueprint;
        let key = digest::of_bytes(format!("{} {} {size} {disk_rate:?}", self.foundation, image.edition()));
        if let Some(snapshot) = self.find(&key).await? {
            return Ok(Some(snapshot));
        }
        let is_first_use = self.note_first_use(&key);
        let can_boot =
            || expected_use == ExpectedUse::Unknown && (is_first_use || self.has_failed_lately(&key));
        if can_boot() {
            return Ok(None);
        }
        let _turn = self.taking.lock().await;
        if can_boot() {
            return Ok(None);
        }
        let taken = self.take(&key, blueprint).await.inspect_err(|error| {
            tracing::warn!(%error, "cannot take a snapshot");
            lock(&self.failures).insert(key.clone(), Instant::now());
        });
        if expected_use == ExpectedUse::Unknown { Ok(taken.ok()) } else { taken.map(Some) }
    }

    async fn take(self: &Arc<Self>, key: &str, blueprint: &Blueprint) -> io::Result<Snapshot> {
        let content_dir = self.content_dir.clone();
        let staging = blocking(move || content_dir.stage()).await?;
        if let Some(snapshot) = self.find(key).await? {
            return Ok(snapshot);
        }
        tracing::info!(size = %blueprint.size, "booting a microVM to take its snapshot");
        boot::boot_and_save(&self.parts, blueprint, staging.path()).await?;
        let (key, foundation, blueprint) = (key.to_owned(), self.foundation.clone(), blueprint.clone());
        let snapshot = blocking(move || Snapshot::publish(staging, &key, foundation, &blueprint)).await?;
        lock(&self.verdicts).insert(snapshot.id().to_owned(), Verdict::sound(&snapshot));
        self.collect().await;
        Ok(snapshot)
    }

    fn has_failed_lately(&self, key: &str) -> bool {
        let mut failures = lock(&self.failures);
        failures.retain(|_, failed_at| failed_at.elapsed() < RETRY_AFTER);
        failures.contains_key(key)
    }

    /// For one that matches its checksums and still does not load.
    pub(super) fn condemn(&self, snapshot: &Snapshot) {
        lock(&self.verdicts).insert(snapshot.id().to_owned(), Verdict::Unfit);
    }

    pub async fn collect(self: &Arc<Self>) {
        let this = Arc::clone(self);
        let collecting = blocking(move || {
            collection::collect(&this.content_dir, &this.foundation, this.budget_bytes)?;
            let kept = this.content_dir.folders()?;
            lock(&this.verdicts).retain(|id, _| kept.iter().any(|folder| folder.ends_with(id)));
            collection::forget_old_marks(&this.seen)
        });
        if let Err(error) = collecting.await {
            tracing::error!(%error, "cannot collect snapshots");
        }
    }

    /// On disk, because each `run --local` is a process of its own.
    fn note_first_use(&self, key: &str) -> bool {
        let made = make_private_folder(&self.seen).and_then(|()| File::create_new(self.seen.join(key)));
        !made.is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    }

    async fn find(self: &Arc<Self>, key: &str) -> io::Result<Option<Snapshot>> {
        let (this, key) = (Arc::clone(self), key.to_owned());
        blocking(move || {
            let entry = this.content_dir.get(&key).ok().flatten();
            Ok(entry.and_then(|entry| Snapshot::open(entry).ok()).filter(|snapshot| this.is_sound(snapshot)))
        })
        .await
    }

    /// Reads it when it is new to this process or has changed, and otherwise keeps it in the host's cache.
    fn is_sound(&self, snapshot: &Snapshot) -> bool {
        let verdict = || lock(&self.verdicts).get(snapshot.id()).cloned();
        let is_fresh = |verdict: &Verdict| matches!(verdict, Verdict::Sound { stamp, read_at } if *stamp == snapshot.stamp && read_at.elapsed() < PREFETCH_EVERY);
        let _turn = (!verdict().as_ref().is_some_and(is_fresh)).then(|| lock(&self.reading));
        let outcome = match verdict() {
            Some(Verdict::Unfit) => return false,
            Some(verdict) if is_fresh(&verdict) => return true,
            Some(Verdict::Sound { stamp, .. }) if stamp == snapshot.stamp => snapshot.prefetch(),
            _ => snapshot.verify(),
        };
        let outcome = outcome.inspect_err(|error| tracing::warn!(%error, "a snapshot is damaged"));
        let verdict = if outcome.is_ok() { Verdict::sound(snapshot) } else { Verdict::Unfit };
        lock(&self.verdicts).insert(snapshot.id().to_owned(), verdict);
        outcome.is_ok()
    }
}

impl Verdict {
    fn sound(snapshot: &Snapshot) -> Self {
        Self::Sound { stamp: snapshot.stamp.clone(), read_at: Instant::now() }
    }
}
