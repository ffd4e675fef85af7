//! A tier proves itself by running a real sandbox, whose boundary the host checks from outside.

use embercell_images::Image;
use embercell_policy::Plan;
use embercell_policy::config::Config;
use embercell_policy::resources::Resources;
use embercell_runtime::guest::Fault;
use embercell_runtime::machines::ExpectedUse;
use embercell_types::record::Runtime;
use embercell_types::request::{CommandLine, TaskRequest, Tier};

use super::{Error, Service, StartError};

impl Service {
    /// The first tier that fails is the answer. None stands in for another.
    pub async fn prove(&self) -> Result<(), StartError> {
        let config = self.config();
        // A new node may have no image but the fleet's.
        self.library().mirror_catalog().await?;
        for (tier, runtime) in config.tiers.enabled() {
            self.prove_tier(&config, tier, runtime).await?;
            tracing::info!(%tier, %runtime, "a sandbox ran, and its boundary holds");
        }
        self.prove_gateway().await
    }

    pub async fn prove_gateway(&self) -> Result<(), StartError> {
        self.gateway.running().await.map(drop).map_err(StartError::Gateway)
    }

    /// What a request gets that names nothing but the tier.
    pub(super) fn admit_default(&self, config: &Config, tier: Tier) -> Result<(Plan, Image), Error> {
        // An image need not have a command of its own, and this one never runs.
        let command = Some(CommandLine::Argv(vec!["true".into()]));
        self.admit_own(TaskRequest { tier: Some(tier), command, ..TaskRequest::default() }, config)
    }

    pub async fn prove_tier(&self, config: &Config, tier: Tier, runtime: Runtime) -> Result<(), StartError> {
        embercell_runtime::assets::check(config, tier, runtime)
            .map_err(|error| StartError::Assets { tier, error })?;
        let (plan, _image) = self.admit_default(config, tier).map_err(StartError::Defaults)?;
        if !self.queue.capacity_when_idle().holds(Resources::for_one(plan.profile.shape().size())) {
            tracing::warn!(
                "too little disk is free for a task of the default size, so such tasks are refused"
            );
        }
        let failed = |fault| StartError::Unproven { tier, runtime, fault };
        let sandbox = self.provider.start(&plan.profile, ExpectedUse::More).await.map_err(failed)?;
        // The file helper is a process under the tier's profile that needs nothing of the image.
        let ran = sandbox.write_files::<&[u8]>("/", &[], |_| Err(std::io::ErrorKind::NotFound.into())).await;
        sandbox.destroy().await;
        ran.and_then(|outcome| outcome.map_err(Fault::Agent)).map_err(failed)
    }
}
