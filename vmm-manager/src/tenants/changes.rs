//! Reads tenants' settings, and tells the work that is under way when its own tenant's have changed.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use embercell_policy::config::Current;
use embercell_store::{Changed, Store};
use embercell_sys::threads::lock;
use embercell_types::tenancy::{Key, Quotas, TenantSettings};
use embercell_types::time::now;
use tokio::sync::watch;
use uuid::Uuid;

use super::accounts::Accounts;
use super::secrets::Secrets;
use crate::deadline::until;
use crate::error::Error;

pub struct Tenants {
    store: Store,
    config: Current,
    /// One channel for each tenant that is being watched.
    channels: Mutex<BTreeMap<String, watch::Sender<()>>>,
    /// How many times any tenant's change has been announced.
    announcements: AtomicU64,
    /// The store's count of changes at the last poll. Absent if every tenant is to count as changed.
    seen: tokio::sync::Mutex<Option<u64>>,
}

/// A tenant's settings, and word of every change to them, its keys or its secrets since they were read.
pub(crate) struct TenantWatch {
    pub settings: TenantSettings,
    pub changes: watch::Receiver<()>,
}

impl TenantWatch {
    pub fn is_current(&self) -> bool {
        self.changes.has_changed().is_ok_and(|has_changed| !has_changed)
    }
}

impl Tenants {
    pub(crate) async fn open(store: Store, config: Current) -> Result<Arc<Self>, Error> {
        let (count, _) = store.tenants().changes_since(0).await?;
        Ok(Arc::new(Self {
            store,
            config,
            channels: Mutex::default(),
            announcements: 0.into(),
            seen: Some(count).into(),
        }))
    }

    pub fn accounts(&self) -> Accounts<'_> {
        Accounts(&self.store)
    }

    pub fn secrets(&self) -> Secrets<'_> {
        Secrets::new(&self.store, &self.config.get())
    }

    pub(crate) async fn settings(&self, tenant: &str) -> Result<TenantSettings, Error> {
        self.store.tenants().settings(tenant).await?.ok_or(Error::NotFound("tenant"))
    }

    /// The tenant's own, and the config's where it has none.
    pub(crate) fn quotas_in(&self, settings: &TenantSettings) -> Quotas {
        settings.quotas.or(self.config.get().quotas)
    }

    pub(crate) async fn quotas(&self, tenant: &str) -> Result<Quotas, Error> {
        Ok(self.quotas_in(&self.settings(tenant).await?))
    }

    /// Absent if the key has expired, was revoked, or has gone with its tenant.
    pub(crate) async fn valid_key(&self, id: Uuid) -> Result<Option<Key>, Error> {
        Ok(self.store.keys().get(id).await?.filter(|key| key.is_valid_at(now())))
    }

    pub(crate) fn subscribe(&self, tenant: &str) -> watch::Receiver<()> {
        lock(&self.channels).entry(tenant.to_owned()).or_default().subscribe()
    }

    pub(crate) async fn watch(&self, tenant: &str) -> Result<TenantWatch, Error> {
        // First, so that no change can fall between the read and the subscription.
        let changes = self.subscribe(tenant);
        Ok(TenantWatch { settings: self.settings(tenant).await?, changes })
    }

    /// Take this before checking a key, so that no change falls between the check and the watch.
    pub fn watch_keys(self: &Arc<Self>) -> KeyWatch {
        KeyWatch { tenants: Arc::clone(self), announcements: Some(self.announcements.load(SeqCst)) }
    }

    /// Announces the changes since the last poll, and then awaits `apply` for them. If that fails, the next poll
    /// has them again. The command line and other nodes change the database too, and nothing signals that.
    pub(crate) async fn poll<Applied: Future<Output = Result<(), Error>>>(
        &self,
        apply: impl FnOnce(Changed) -> Applied,
    ) -> Result<(), Error> {
        let mut seen = self.seen.lock().await;
        let (count, changed) = self.store.tenants().changes_since(seen.unwrap_or(0)).await?;
        lock(&self.channels).retain(|_, channel| channel.receiver_count() > 0);
        if *seen != Some(count) {
            let changed = if seen.is_some() { changed } else { Changed::All };
            self.announce(&changed);
            apply(changed).await?;
            *seen = Some(count);
        }
        Ok(())
    }

    /// For a reload, which changes every tenant's defaults and is not counted in the store.
    pub(crate) async fn mark_all_changed(&self) {
        self.announce(&Changed::All);
        *self.seen.lock().await = None;
    }

    fn announce(&self, changed: &Changed) {
        self.announcements.fetch_add(1, SeqCst);
        for (tenant, channel) in lock(&self.channels).iter() {
            if !matches!(changed, Changed::Tenants(names) if !names.contains(tenant)) {
                channel.send_replace(());
            }
        }
    }
}

pub struct KeyWatch {
    tenants: Arc<Tenants>,
    /// How many there had been before the key was checked, if that is known.
    announcements: Option<u64>,
}

impl KeyWatch {
    /// For a key that was checked before this watch was taken.
    pub fn taken_late(self) -> Self {
        Self { announcements: None, ..self }
    }

    /// Returns when `key` expires, is revoked, or can no longer be shown to be valid.
    pub async fn until_invalid(self, key: Key) {
        let mut changes = self.tenants.subscribe(&key.tenant);
        if self.announcements != Some(self.tenants.announcements.load(SeqCst)) {
            changes.mark_changed();
        }
        let revoked = async {
            while changes.changed().await.is_ok()
                && matches!(self.tenants.valid_key(key.id).await, Ok(Some(_)))
            {}
        };
        tokio::select! {
            () = revoked => {}
            () = until(key.expires_at) => {}
        }
    }
}
