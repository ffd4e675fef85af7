//! Which runtime the operator provides for each tier.

use embercell_types::record::Runtime;
use embercell_types::request::Tier;
use serde::Deserialize;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tiers {
    /// This tier cannot be disabled, because it is the default for requests.
    untrusted: Setting<Runtime>,
    standard: Setting<Choice>,
    trusted: Setting<Choice>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Setting<T> {
    runtime: Option<T>,
}

impl<T> Default for Setting<T> {
    fn default() -> Self {
        Self { runtime: None }
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    Firecracker,
    Gvisor,
    Disabled,
}

impl Tiers {
    /// `None` for a tier that is disabled.
    pub fn runtime(&self, tier: Tier) -> Option<Runtime> {
        let choice = match tier {
            Tier::Untrusted => return self.untrusted.runtime.or(Some(Runtime::Firecracker)),
            Tier::Standard => self.standard.runtime,
            Tier::Trusted => self.trusted.runtime,
        };
        match choice {
            Some(Choice::Firecracker) => Some(Runtime::Firecracker),
            Some(Choice::Gvisor) | None => Some(Runtime::Gvisor),
            Some(Choice::Disabled) => None,
        }
    }

    /// Returns the enabled tiers with their runtimes, from the strictest to the loosest.
    pub fn enabled(&self) -> impl Iterator<Item = (Tier, Runtime)> {
        [Tier::Untrusted, Tier::Standard, Tier::Trusted]
            .into_iter()
            .filter_map(|tier| Some((tier, self.runtime(tier)?)))
    }

    pub fn uses(&self, runtime: Runtime) -> bool {
        self.enabled().any(|(_, used)| used == runtime)
    }

    /// A stricter tier must never have a weaker runtime than a looser one.
    pub(super) fn inversion(&self) -> Option<String> {
        let mut pairs = self.enabled().zip(self.enabled().skip(1));
        let ((strict, weak), (loose, strong)) =
            pairs.find(|((_, first), (_, second))| first.is_weaker_than(*second))?;
        Some(format!(
            "tiers.{strict}.runtime: {weak} is weaker than {strong}, which the looser tier {loose} has"
        ))
    }
}
