//! The sandbox that a request gets.

use embercell_images::{Account, Accounts, Image, ImageConfig};
use serde::{Deserialize, Serialize};

use super::refusal::{Refusal, require};
use crate::config::Config;
use crate::record::{Isolation, Runtime, Size};
use crate::request::{Object, ResourceRequest, TaskRequest, Tier};

/// All that admission needs to know of an image.
pub struct ImageFacts {
    pub digest: String,
    pub config: ImageConfig,
    pub accounts: Accounts,
}

impl From<&Image> for ImageFacts {
    fn from(image: &Image) -> Self {
        Self { digest: image.digest(), config: image.config().clone(), accounts: image.accounts().clone() }
    }
}

/// A runtime starts nothing without one, and only admission makes one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Profile {
    tier: Tier,
    runtime: Runtime,
    image_digest: String,
    size: Size,
    user: Account,
    max_processes: u32,
}

impl Profile {
    pub(super) fn resolve(
        request: &TaskRequest,
        image: &ImageFacts,
        config: &Config,
    ) -> Result<Self, Refusal> {
        let tier = request.tier.unwrap_or_default();
        if tier != Tier::Untrusted {
            return Err(Refusal::TierNotAllowed);
        }
        refuse_network(request)?;
        Ok(Self {
            tier,
            runtime: config.tiers.untrusted.runtime.unwrap_or(Runtime::Firecracker),
            image_digest: image.digest.clone(),
            size: choose_size(request, config)?,
            user: choose_user(request, image)?,
            max_processes: config.limits.processes,
        })
    }

    pub fn image_digest(&self) -> &str {
        &self.image_digest
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn user(&self) -> &Account {
        &self.user
    }

    pub fn max_processes(&self) -> u32 {
        self.max_processes
    }

    pub fn isolation(&self) -> Isolation {
        Isolation {
            tier: self.tier,
            runtime: self.runtime,
            user: self.user.name.clone(),
            allow_root: false,
            image_digest: self.image_digest.clone(),
            start: None,
        }
    }
}

fn refuse_network(request: &TaskRequest) -> Result<(), Refusal> {
    if let Some(Object(egress)) = &request.egress {
        if let Some(entry) = egress.allow.iter().flatten().next() {
            return Err(Refusal::EgressNotAllowed { entry: format!("{entry:?}") });
        }
        if egress.allow_internet == Some(true) {
            return Err(Refusal::EgressNotAllowed { entry: "allow_internet".into() });
        }
    }
    match request.secrets.iter().flatten().next() {
        Some((_, name)) => Err(Refusal::UnknownSecret { name: name.clone() }),
        None => Ok(()),
    }
}

fn choose_size(request: &TaskRequest, config: &Config) -> Result<Size, Refusal> {
    let (Object(asked), default) = (request.resources.clone().unwrap_or_default(), config.defaults.resources);
    for (name, value) in
        [("cpus", asked.cpus), ("memory_mib", asked.memory_mib), ("disk_mib", asked.disk_mib)]
    {
        require(value != Some(0), format!("resources.{name}"), "must be at least 1")?;
    }
    let wanted = ResourceRequest {
        cpus: asked.cpus.or(default.cpus),
        memory_mib: asked.memory_mib.or(default.memory_mib),
        disk_mib: asked.disk_mib.or(default.disk_mib),
    };
    config.smallest_size(&wanted).ok_or_else(|| Refusal::TooLarge {
        offered: config.sizes.values().map(Size::to_string).collect::<Vec<_>>().join("; "),
    })
}

fn choose_user(request: &TaskRequest, image: &ImageFacts) -> Result<Account, Refusal> {
    let name = request.user.as_deref().unwrap_or(&image.config.user);
    let unknown = || Refusal::invalid("user", format!("the image has no user or group {name:?}"));
    let mut user = image.accounts.resolve(name).ok_or_else(unknown)?;
    if user.uid == 0 || user.gid == 0 {
        return Err(Refusal::RootNotAllowed);
    }
    user.groups.retain(|group| *group != 0);
    Ok(user)
}
