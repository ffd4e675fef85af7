//! Puts another config in force, as a whole or not at all.

use std::sync::Arc;

use embercell_policy::config::Config;
use embercell_runtime::doctor;
use embercell_store::audit::Event;
use embercell_sys::threads::lock;

use super::{Service, StartError};
use crate::capacity::host_capacity;
use crate::secrets::Secrets;

#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    #[error("only a restart can change {}", .0.join(", "))]
    NeedsRestart(Vec<&'static str>),
    #[error("secrets_key_file: {0}")]
    SecretsKey(super::Error),
    #[error(transparent)]
    Unusable(#[from] StartError),
}

impl Service {
    /// For one caller at a time.
    pub async fn reload(&self, new: Config) -> Result<(), ReloadError> {
        let old = self.config();
        self.check_changes(&old, &new).await?;
        let library = self.library().under(&new).map_err(StartError::from)?;
        let gateway = self.gateway.successor_for(&new).await.map_err(StartError::Gateway)?;
        let reloaded = Event::server_reloaded(&new, &self.receipt_key().id());
        self.store.audit().add(reloaded).await.map_err(StartError::from)?;

        // A waiting sandbox's packet rules were made from these two.
        let has_other_rules =
            (&old.egress.allow_private, &old.egress.deny) != (&new.egress.allow_private, &new.egress.deny);
        self.queue.set_capacity(host_capacity(&new.capacity));
        *lock(&self.library) = Arc::new(library);
        self.config.send_replace(Arc::new(new));
        if has_other_rules {
            self.pools.drain();
        }
        if let Some(successor) = gateway {
            self.gateway.hand_over_to(successor).await;
        }
        self.reconsider_access().await;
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
                self.prove_tier(new, tier, runtime).await?;
                self.pools.tier_health.note_start(tier, true);
            } else if self.admit_default(old, tier).is_ok() {
                self.admit_default(new, tier).map_err(StartError::Defaults)?;
            }
        }
        Ok(())
    }

    /// For `/v1/status` and `/metrics`. A reload can fail before there is a config to offer.
    pub fn note_reload(&self, error: Option<String>) {
        *lock(&self.reload_error) = error;
    }
}
