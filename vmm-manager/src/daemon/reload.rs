//! Puts another config in force, as a whole or not at all.

use std::sync::Arc;

use embercell_policy::config::Config;
use embercell_runtime::doctor;
use embercell_store::Store;
use embercell_store::audit::Event;
use tokio::sync::watch;

use super::proof::Prover;
use crate::capacity::host_capacity;
use crate::error::{Error, StartError};
use crate::instance::Instances;
use crate::quotas::QuotaEnforcer;
use crate::scheduler::Scheduler;
use crate::tenants::{Secrets, Tenants};

#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    #[error("only a restart can change {}", .0.join(", "))]
    NeedsRestart(Vec<&'static str>),
    #[error("secrets_key_file: {0}")]
    SecretsKey(Error),
    #[error(transparent)]
    Unusable(#[from] StartError),
}

pub struct Reloader {
    pub(super) config: watch::Sender<Arc<Config>>,
    pub(super) store: Store,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) tenants: Arc<Tenants>,
    pub(super) quotas: Arc<QuotaEnforcer>,
    pub(super) instances: Arc<Instances>,
    pub(super) prover: Arc<Prover>,
    pub(super) receipt_key_id: String,
}

impl Reloader {
    /// For one caller at a time.
    pub async fn reload(&self, new: Config) -> Result<(), ReloadError> {
        let old = self.config.borrow().clone();
        self.check_changes(&old, &new).await?;
        let images = self.instances.images.current().under(&new).map_err(StartError::from)?;
        let gateway = self.instances.gateway.successor_for(&new).await.map_err(StartError::Gateway)?;
        let reloaded = Event::server_reloaded(&new, &self.receipt_key_id);
        self.store.audit().add(reloaded).await.map_err(StartError::from)?;

        // A waiting sandbox's packet rules were made from these two.
        let has_other_rules =
            (&old.egress.allow_private, &old.egress.deny) != (&new.egress.allow_private, &new.egress.deny);
        self.scheduler.set_capacity(host_capacity(&new.capacity));
        self.instances.images.replace(images);
        self.config.send_replace(Arc::new(new));
        if has_other_rules {
            self.instances.pools.drain();
        }
        if let Some(successor) = gateway {
            self.instances.gateway.hand_over_to(successor).await;
        }
        self.tenants.mark_all_changed().await;
        // If this fails, the next poll for changes tries again.
        if let Err(error) = self.quotas.notice_changes().await {
            tracing::warn!(%error, "cannot yet apply the new quotas");
        }
        Ok(())
    }

    /// Only what has changed is checked, so that a fault of the host's cannot keep a stricter policy out.
    async fn check_changes(&self, old: &Config, new: &Config) -> Result<(), ReloadError> {
        let fixed = old.needing_restart(new);
        if !fixed.is_empty() {
            return Err(ReloadError::NeedsRestart(fixed));
        }
        if old.secrets_key_file != new.secrets_key_file {
            Secrets::new(&self.store, new).check_key().await.map_err(ReloadError::SecretsKey)?;
        }
        for (tier, runtime) in new.tiers.enabled() {
            if old.tiers.runtime(tier) != Some(runtime) {
                doctor::check_host(new).map_err(StartError::from)?;
                self.prover.prove_tier(new, tier, runtime).await?;
                self.instances.pools.tier_health.note_start(tier, true);
            } else if self.prover.admit_default(old, tier).is_ok() {
                self.prover.admit_default(new, tier).map_err(StartError::Defaults)?;
            }
        }
        Ok(())
    }
}
