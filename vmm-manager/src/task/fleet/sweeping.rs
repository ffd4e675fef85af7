//! Removes a node's old copies of what is in the bucket, and from the bucket what no row names.

use std::path::Path;
use std::time::Duration;

use embercell_sys::threads::{blocking, lock};
use embercell_types::digest::Digest;
use futures_util::TryStreamExt;
use uuid::Uuid;

use super::Fleet;
use crate::task::folders::remove_orphans;
use crate::task::{Error, Service};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
const COPIES_ARE_KEPT_FOR: Duration = Duration::from_secs(600);
/// Far longer than an object waits for its row. The bucket is swept as often.
const LITTER_AFTER: Duration = Duration::from_secs(3600);

fn is_younger_than(age: Duration, path: &Path) -> bool {
    let found = path.symlink_metadata().and_then(|found| found.modified());
    found.is_ok_and(|time| time.elapsed().unwrap_or_default() < age)
}

impl Service {
    pub(super) async fn keep_sweeping(&self, fleet: &Fleet) {
        for round in 0u64.. {
            let sweep = async {
                self.sweep_copies().await?;
                if round % 60 == 59 {
                    self.sweep_homes().await?;
                }
                if self.store.settings().take_chore("next_sweep", LITTER_AFTER).await? {
                    self.store.settings().forget_old_commit_counts().await?;
                    self.sweep_bucket(fleet).await?;
                }
                Ok::<(), Error>(())
            };
            if let Err(error) = sweep.await {
                tracing::warn!(%error, "cannot sweep");
            }
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    async fn sweep_copies(&self) -> Result<(), Error> {
        let (folders, live) =
            (self.folders.clone(), Vec::from_iter(lock(&self.live).keys().map(Uuid::to_string)));
        let sweep = move |folder: &Path| {
            let is_kept = |name: &str| {
                live.iter().any(|id| id == name) || is_younger_than(COPIES_ARE_KEPT_FOR, &folder.join(name))
            };
            remove_orphans(folder, is_kept)
        };
        Ok(blocking(move || sweep(&folders.results).and_then(|()| sweep(&folders.uploads))).await?)
    }

    /// Another node's retention may have deleted their rows.
    async fn sweep_homes(&self) -> Result<(), Error> {
        let (dirs, ids) = (
            self.lasting.dirs.clone(),
            std::collections::BTreeSet::from_iter(self.store.sandboxes().ids_with_snapshots().await?),
        );
        let is_new = move |dirs: &crate::task::SandboxDirs, name: &str| {
            name.parse().is_ok_and(|id| is_younger_than(LITTER_AFTER, &dirs.of(id).0))
        };
        Ok(blocking(move || dirs.remove_orphans(|name| ids.contains(name) || is_new(&dirs, name))).await?)
    }

    async fn sweep_bucket(&self, fleet: &Fleet) -> Result<(), Error> {
        for folder in ["inputs", "uploads", "images"] {
            let mut keys = fleet.bucket.older_than(folder, LITTER_AFTER);
            while let Some(key) = keys.try_next().await? {
                let name = key.split('/').nth(1).unwrap_or_default();
                let is_needed = match (folder, name.parse::<Uuid>(), Digest::from_hex(name)) {
                    ("inputs", Ok(task), _) => self.store.placements().contains(task).await?,
                    ("uploads", Ok(upload), _) => self.store.placements().is_upload_needed(upload).await?,
                    ("images", _, Some(digest)) => {
                        self.store.catalog().is_image_named(&digest).await?
                            || self
                                .store
                                .placements()
                                .images_in_use()
                                .await?
                                .iter()
                                .any(|(_, used)| *used == digest)
                    }
                    _ => true,
                };
                if !is_needed {
                    fleet.bucket.remove(&key).await?;
                }
            }
        }
        Ok(())
    }
}
