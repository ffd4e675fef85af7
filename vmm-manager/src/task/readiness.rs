//! Whether a task that came now could run.

use std::time::Duration;

use embercell_policy::config::Config;
use embercell_types::record::{Runtime, Versions};
use embercell_types::request::Tier;

use super::admission::check_fits;
use super::{Error, Service, StartError};

/// A caller's broken image raises a doubt too, and must cost the host no more proofs than this.
const PROVE_AT_MOST_EVERY: Duration = Duration::from_secs(5);

impl Service {
    /// Anyone may ask, so it starts nothing, and its error names nothing of the host's.
    pub async fn check_ready(&self) -> Result<(), Error> {
        if self.draining.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        if self.is_drained() {
            return Err(Error::NotReady("this node is drained".into()));
        }
        self.disk.check()?;
        self.store.check().await?;
        if self.is_bucket_down() {
            return Err(Error::Outage("the bucket does not answer".into()));
        }
        if self.gateway.is_down() {
            return Err(Error::NotReady("the egress gateway does not start".into()));
        }
        let config = self.config();
        for (tier, _) in config.tiers.enabled() {
            if self.condition_of(&config, tier).await.is_err() {
                return Err(Error::NotReady(format!("the {tier} tier cannot start sandboxes")));
            }
        }
        Ok(())
    }

    /// What the tier's next sandbox would run on, or why there would be none.
    pub(super) async fn condition_of(&self, config: &Config, tier: Tier) -> Result<Versions, String> {
        let (plan, _image) =
            self.admit_default(config, tier).map_err(|error| StartError::Defaults(error).to_string())?;
        check_fits(&plan, self.queue.capacity_when_idle())
            .map_err(|refusal| format!("a task of the default size is refused: {refusal}"))?;
        let (runtimes, shape) = (&self.provider.runtimes, plan.profile.shape());
        runtimes.check_fit(shape).await.map_err(|error| error.to_string())?;
        match self.pools.tier_health.confirmed(tier) {
            Some(cause) => Err(cause),
            None => runtimes.versions(shape).await.map_err(|error| error.to_string()),
        }
    }

    /// Never returns. A tier that is in doubt proves itself as it did at the start, until it passes.
    pub(super) async fn keep_proving(&self) {
        loop {
            tokio::time::sleep(PROVE_AT_MOST_EVERY).await;
            let config = self.config();
            for tier in self.pools.tier_health.tiers() {
                if let Some(runtime) = config.tiers.runtime(tier) {
                    self.settle_doubt(&config, tier, runtime).await;
                }
            }
        }
    }

    async fn settle_doubt(&self, config: &Config, tier: Tier, runtime: Runtime) {
        let tier_health = &self.pools.tier_health;
        match self.prove_tier(config, tier, runtime).await {
            Ok(()) => {
                if tier_health.confirmed(tier).is_some() {
                    tracing::info!(%tier, "the tier can start sandboxes again");
                }
                tier_health.note_start(tier, true);
            }
            Err(error) => {
                if tier_health.confirmed(tier).is_none() {
                    tracing::warn!(%error, "the server is not ready");
                }
                tier_health.confirm(tier, error.to_string());
            }
        }
    }
}
