//! A tier proves itself by running a real sandbox, whose boundary the host checks from outside.

use std::sync::Arc;

use embercell_images::Image;
use embercell_policy::Plan;
use embercell_policy::config::Config;
use embercell_runtime::baseline::Baseline;
use embercell_runtime::guest::Fault;
use embercell_runtime::machines::ExpectedUse;
use embercell_types::record::{Runtime, Versions};
use embercell_types::request::{CommandLine, TaskRequest, Tier};

use crate::admission::Admission;
use crate::error::{Error, StartError};
use crate::instance::Instances;

pub struct Prover {
    pub(super) admission: Arc<Admission>,
    pub(super) instances: Arc<Instances>,
}

impl Prover {
    /// It fails at the first tier that fails. No tier is replaced by another.
    pub async fn prove(&self) -> Result<(), StartError> {
        let config = self.admission.config.get();
        // A new node may have no image but the fleet's.
        self.instances.images.current().shared.mirror_catalog().await?;
        for (tier, runtime) in config.tiers.enabled() {
            self.prove_tier(&config, tier, runtime).await?;
            tracing::info!(%tier, %runtime, "a sandbox ran, and its boundary holds");
        }
        self.prove_gateway().await
    }

    pub async fn prove_gateway(&self) -> Result<(), StartError> {
        self.instances.gateway.running().await.map(drop).map_err(StartError::Gateway)
    }

    /// What a request gets that names nothing but the tier.
    pub(super) fn admit_default(&self, config: &Config, tier: Tier) -> Result<(Plan, Image), Error> {
        // An image need not have a command of its own, and this one never runs.
        let command = Some(CommandLine::Argv(vec!["true".into()]));
        self.admission.admit_own(TaskRequest { tier: Some(tier), command, ..TaskRequest::default() }, config)
    }

    pub async fn prove_tier(&self, config: &Config, tier: Tier, runtime: Runtime) -> Result<(), StartError> {
        embercell_runtime::assets::check(config, tier, runtime)
            .map_err(|error| StartError::Assets { tier, error })?;
        let (plan, _image) = self.admit_default(config, tier).map_err(StartError::Defaults)?;
        if self.admission.check_fits(&plan).is_err() {
            tracing::warn!(
                "too little disk is free for a task of the default size, so such tasks are refused"
            );
        }
        let failed = |fault| StartError::Unproven { tier, runtime, fault };
        let sandbox =
            self.instances.provider.start(&plan.profile, ExpectedUse::More).await.map_err(failed)?;
        // The file helper is a process under the tier's profile that needs nothing of the image.
        let ran = sandbox.write_files::<&[u8]>("/", &[], |_| Err(std::io::ErrorKind::NotFound.into())).await;
        sandbox.destroy().await;
        ran.and_then(|outcome| outcome.map_err(Fault::Agent)).map_err(failed)
    }

    /// What the tier's next sandbox would run on, or why there would be none.
    pub(super) async fn condition_of(&self, config: &Config, tier: Tier) -> Result<Versions, String> {
        let (plan, _image) =
            self.admit_default(config, tier).map_err(|error| StartError::Defaults(error).to_string())?;
        self.admission
            .check_fits(&plan)
            .map_err(|refusal| format!("a task of the default size is refused: {refusal}"))?;
        let runtimes = &self.instances.provider.runtimes;
        let shape = plan.profile.shape();
        runtimes.check_fit(shape).await.map_err(|error| error.to_string())?;
        match self.instances.pools.tier_health.confirmed(tier) {
            Some(cause) => Err(cause),
            None => runtimes.versions(shape).await.map_err(|error| error.to_string()),
        }
    }

    /// A tier that has failed to start a sandbox proves itself as it did at the start, until it passes.
    pub(super) async fn prove_suspect_tiers(&self) {
        let config = self.admission.config.get();
        for tier in self.instances.pools.tier_health.tiers() {
            if let Some(runtime) = config.tiers.runtime(tier) {
                self.prove_again(&config, tier, runtime).await;
            }
        }
    }

    async fn prove_again(&self, config: &Config, tier: Tier, runtime: Runtime) {
        let tier_health = &self.instances.pools.tier_health;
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

    /// For the benchmark: runs what `request` asks for, outside the daemon.
    pub fn baseline(&self, request: TaskRequest) -> Result<Baseline, Error> {
        let (plan, image) = self.admission.admit_own(request, &self.admission.config.get())?;
        Ok(Baseline {
            provider: Arc::clone(&self.instances.provider),
            allocator: Arc::clone(&self.instances.allocator),
            image,
            plan,
        })
    }
}
