//! Brings changes to keys, tenants and secrets to bear on what is already under way.

use std::time::Duration;

use embercell_types::tenancy::{Key, TenantSettings};
use embercell_types::time::now;
use tokio::sync::watch;

use super::{Error, Service};

/// The store counts from zero.
const NO_COUNT: i64 = -1;

/// A tenant's settings, and word of every change that is noticed after they were read.
pub(super) struct Standing {
    pub settings: TenantSettings,
    pub changes: watch::Receiver<i64>,
}

impl Standing {
    pub fn is_current(&self) -> bool {
        self.changes.has_changed().is_ok_and(|has_changed| !has_changed)
    }
}

impl Service {
    /// Cheap when nothing has changed. The command line changes the database too, and nothing signals that.
    pub async fn notice_access_changes(&self) -> Result<(), Error> {
        let count = self.store.tenants().changes_since(0).await?.0.cast_signed();
        if count != *self.access_changes.borrow() {
            // So that a submit cannot put back quotas that it read before the change.
            let _handover = self.handover.lock().await;
            for tenant in self.queue.tenants() {
                self.load_quotas(&tenant).await?;
            }
            self.access_changes.send_replace(count);
        }
        Ok(())
    }

    /// For a change that the store does not count. If it cannot be read now, housekeeping tries again.
    pub(super) async fn reconsider_access(&self) {
        self.access_changes.send_replace(NO_COUNT);
        if let Err(error) = self.notice_access_changes().await {
            tracing::warn!(%error, "cannot yet apply the new quotas");
        }
    }

    pub(super) async fn settings_of(&self, tenant: &str) -> Result<TenantSettings, Error> {
        self.store.tenants().settings(tenant).await?.ok_or(Error::NotFound("tenant"))
    }

    pub(super) async fn standing_of(&self, tenant: &str) -> Result<Standing, Error> {
        let changes = self.access_changes.subscribe();
        Ok(Standing { settings: self.settings_of(tenant).await?, changes })
    }

    pub(super) async fn load_quotas(&self, name: &str) -> Result<(), Error> {
        if let Some(settings) = self.store.tenants().settings(name).await? {
            self.queue.set_quotas(name, &settings.quotas.or(self.config().quotas));
        }
        Ok(())
    }

    /// Take this before checking a key, so that no change falls between the check and the watch.
    pub fn watch_keys(&self) -> KeyWatch {
        KeyWatch { changes: self.access_changes.subscribe(), store: self.store.clone() }
    }
}

pub struct KeyWatch {
    changes: watch::Receiver<i64>,
    store: embercell_store::Store,
}

impl KeyWatch {
    /// For a key that was checked before this watch was taken.
    pub fn taken_late(mut self) -> Self {
        self.changes.mark_changed();
        self
    }

    /// Returns when `key` expires, is revoked, or can no longer be shown to be valid.
    pub async fn until_invalid(mut self, key: Key) {
        let left = key
            .expires_at
            .map_or(Duration::MAX, |expiry| expiry.duration_since(now()).try_into().unwrap_or_default());
        let revoked = async {
            while self.changes.changed().await.is_ok() {
                if !self
                    .store
                    .keys()
                    .get(key.id)
                    .await
                    .is_ok_and(|key| key.is_some_and(|key| key.is_valid_at(now())))
                {
                    return;
                }
            }
        };
        let _ = tokio::time::timeout(left, revoked).await;
    }
}
