//! Finds a request's image, and puts the request to policy.

use std::time::Duration;

use embercell_images::Image;
use embercell_images::rejection::Cause;
use embercell_policy::config::Config;
use embercell_policy::resources::Resources;
use embercell_policy::{Caller, ImageFacts, Inputs, Plan, Purpose, Refusal};
use embercell_types::image::Pull;
use embercell_types::reference::Reference;
use embercell_types::request::TaskRequest;

use super::{Error, Service};
use crate::capacity::host_capacity;
use crate::library::Choice;

/// The caller waits through this for the answer to its request.
const RESOLVE_DEADLINE: Duration = Duration::from_secs(90);

pub struct Admitted {
    pub plan: Plan,
    pub inputs: Inputs,
    /// Absent if the plan has it to pull.
    pub image: Option<Image>,
}

impl Service {
    pub(super) async fn admit(
        &self,
        request: TaskRequest,
        purpose: Purpose,
        caller: &Caller,
    ) -> Result<Admitted, Error> {
        let tenant = purpose.image_tenant(&caller.key.tenant);
        let (facts, image, pull) = match self
            .library()
            .choose(tenant, &caller.key.owner, embercell_policy::image_name(&request, &self.config()))
            .await?
        {
            Choice::Here(named, image) => {
                (ImageFacts::of(&named, image.config(), image.accounts()), Some(image), None)
            }
            Choice::Remote(reference) => {
                let pull = self.resolve(tenant, &reference).await?;
                (ImageFacts::of_pull(&pull), None, Some(pull))
            }
        };
        let (mut plan, inputs) =
            match embercell_policy::admit(request, purpose, caller, &facts, &self.config()) {
                Err(refusal @ Refusal::TierDisabled(tier)) => {
                    return Err(self.elsewhere_or(caller, tier, None, refusal.into()).await);
                }
                admitted => admitted?,
            };
        if let Err(refusal) = check_fits(&plan, self.queue.capacity_when_idle()) {
            let shape = plan.profile.shape();
            return Err(self.elsewhere_or(caller, shape.tier(), Some(shape), refusal.into()).await);
        }
        plan.pull = pull;
        Ok(Admitted { plan, inputs, image })
    }

    /// For the host's own requests, which run on the catalog alone.
    pub(super) fn admit_own(&self, request: TaskRequest, config: &Config) -> Result<(Plan, Image), Error> {
        let name = embercell_policy::image_name(&request, config);
        let Some((named, image)) = self.library().catalog.open(name)? else {
            return Err(self.library().unknown(name)?.into());
        };
        let facts = ImageFacts::of(&named, image.config(), image.accounts());
        let (plan, _) = embercell_policy::admit(request, Purpose::Command, &Caller::host(), &facts, config)?;
        // They write next to nothing, and a server must start on a full disk, to adopt and to delete.
        check_fits(&plan, host_capacity(&config.capacity))?;
        Ok((plan, image))
    }

    async fn resolve(&self, tenant: Option<&str>, reference: &Reference) -> Result<Pull, Error> {
        let progress = self.library().import_progress(None, self.stopping.child_token());
        let resolve = async {
            let _turn = self.imports.resolving.take(tenant.unwrap_or_default()).await;
            self.library().resolve(tenant, reference, &progress).await
        };
        let late =
            |_| Cause::Unreachable.because(format_args!("{} took too long to answer", reference.registry));
        let outcome = tokio::time::timeout(RESOLVE_DEADLINE, resolve).await.map_err(late)?;
        if self.stopping.is_cancelled() { Err(Error::ShuttingDown) } else { outcome }
    }

    /// Whether a task that was admitted with root may still have it, though its tenant may not.
    pub(super) fn has_root_of_its_own(&self, plan: &Plan, image: &str) -> bool {
        let is_granted =
            || matches!(self.library().catalog.meant_by(image), Ok(Some(named)) if named.allow_root);
        plan.profile.allow_root() && (plan.purpose == Purpose::CatalogBuild || is_granted())
    }
}

pub(super) fn check_fits(plan: &Plan, room: Resources) -> Result<(), Refusal> {
    let size = plan.profile.shape().size();
    if room.holds(Resources::for_one(size)) {
        return Ok(());
    }
    let disk = match room.disk_mib {
        u64::MAX => String::new(),
        mib => format!(", and {mib} MiB of disk that sandboxes may take"),
    };
    let host = format!("{} CPU and {} MiB memory{disk}", room.cpus, room.memory_mib);
    Err(Refusal::TooLarge { why: format!("it rounds up to {size}, and this host has {host}") })
}
