//! The sandbox that a request gets.

use embercell_images::{Account, Accounts, Image, ImageConfig};
use serde::{Deserialize, Serialize};

use super::refusal::{Refusal, require};
use super::{Caller, Shape};
use crate::config::Config;
use crate::record::{Isolation, Size};
use crate::request::{Object, TaskRequest, Tier};

/// All that admission needs to know of an image.
pub struct ImageFacts {
    pub digest: String,
    /// The loosest tier that its provenance allows.
    pub tier_floor: Tier,
    pub config: ImageConfig,
    pub accounts: Accounts,
}

impl From<&Image> for ImageFacts {
    fn from(image: &Image) -> Self {
        // All that is in the catalog is the operator's own.
        Self {
            digest: image.digest(),
            tier_floor: Tier::Trusted,
            config: image.config().clone(),
            accounts: image.accounts().clone(),
        }
    }
}

/// A sandbox's shape, and what binds when a task claims it. Only admission makes one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Profile {
    shape: Shape,
    user: Account,
    allow_root: bool,
}

impl Profile {
    pub(super) fn resolve(
        request: &TaskRequest,
        caller: &Caller,
        image: &ImageFacts,
        config: &Config,
    ) -> Result<Self, Refusal> {
        let (tier, allow_root) = (request.tier.unwrap_or_default(), caller.settings.allow_root);
        caller.require_tier(tier)?;
        Ok(Self {
            shape: Shape::resolve(tier, choose_size(request, caller, config)?, image, config)?,
            user: choose_user(request, image, allow_root)?,
            allow_root,
        })
    }

    /// A task may start long after it was admitted. It must not run on what the operator has since withdrawn.
    pub fn check_still_granted(&self, allow_root: bool, config: &Config) -> Result<(), &'static str> {
        match config.tiers.runtime(self.shape.tier()) {
            _ if self.allow_root && !allow_root => Err("its tenant no longer has allow_root"),
            Some(runtime) if runtime == self.shape.runtime() => Ok(()),
            _ => Err("its tier no longer has the runtime that it was admitted for"),
        }
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn allow_root(&self) -> bool {
        self.allow_root
    }

    pub fn user(&self) -> &Account {
        &self.user
    }

    pub fn isolation(&self) -> Isolation {
        Isolation {
            tier: self.shape.tier(),
            runtime: self.shape.runtime(),
            user: self.user.name.clone(),
            allow_root: self.allow_root,
            image_digest: self.shape.image_digest().to_owned(),
            start: None,
        }
    }
}

fn choose_size(request: &TaskRequest, caller: &Caller, config: &Config) -> Result<Size, Refusal> {
    let (Object(asked), settings) = (request.resources.clone().unwrap_or_default(), &caller.settings);
    for (name, value) in asked.named() {
        require(value != Some(0), format!("resources.{name}"), "must be at least 1")?;
    }
    let size = config.smallest_size(&asked.or(settings.default_resources).or(config.defaults.resources));
    let size = size.ok_or_else(|| {
        let offered: Vec<_> = config.sizes.values().map(Size::to_string).collect();
        Refusal::TooLarge { why: format!("no size is that large; this host offers {}", offered.join("; ")) }
    })?;
    let (max, quotas) = (settings.max_resources, settings.quotas.or(config.quotas));
    for (setting, most, amount) in [
        ("max_resources.cpus", max.cpus, size.cpus),
        ("max_resources.memory_mib", max.memory_mib, size.memory_mib),
        ("max_resources.disk_mib", max.disk_mib, size.disk_mib),
        ("quotas.cpus", quotas.cpus, size.cpus),
        ("quotas.memory_mib", quotas.memory_mib, size.memory_mib),
    ] {
        if let Some(most) = most.filter(|most| amount > *most) {
            return Err(Refusal::TooLarge {
                why: format!("it rounds up to {size}, and the tenant's {setting} is {most}"),
            });
        }
    }
    Ok(size)
}

fn choose_user(request: &TaskRequest, image: &ImageFacts, allow_root: bool) -> Result<Account, Refusal> {
    let name = request.user.as_deref().unwrap_or(&image.config.user);
    let unknown = || Refusal::invalid("user", format!("the image has no user or group {name:?}"));
    let mut user = image.accounts.resolve(name).ok_or_else(unknown)?;
    if !allow_root && (user.uid == 0 || user.gid == 0) {
        return Err(Refusal::RootNotAllowed);
    }
    user.groups.retain(|group| allow_root || *group != 0);
    Ok(user)
}
