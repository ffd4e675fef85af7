//! What a request may reach, and which secrets it may use there.

use std::collections::BTreeMap;

use embercell_types::egress::destination::Host;
use embercell_types::egress::entry::{Entry, Hosts};
use embercell_types::egress::ledger::Reason;
use embercell_types::egress::rules::{RequestedEgress, Rules};
use embercell_types::request::{EgressRequest, TaskRequest};
use serde::{Deserialize, Serialize};

use crate::caller::Caller;
use crate::config::Config;
use crate::refusal::{Refusal, checked_name, require};

const MAX_ENTRIES: usize = 256;
const MAX_SECRETS: usize = 64;

/// The egress and secrets that a request asked for. The host's and tenant's ceilings are not stored here,
/// because the current ones always apply, both in the queue and while running.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Access {
    pub asked: RequestedEgress,
    /// The secret's name for each variable.
    pub secrets: BTreeMap<String, String>,
    /// True for a sandbox cloned from another owner's. That owner chose the secrets' names and started the
    /// processes, so the new owner's personal secrets are withheld.
    #[serde(default)]
    pub only_shared_secrets: bool,
}

impl Access {
    pub(super) fn resolve(request: &TaskRequest, caller: &Caller, config: &Config) -> Result<Self, Refusal> {
        let asked = asked(request.egress.clone().unwrap_or_default().0, caller, config)?;

        let secrets = request.secrets.clone().unwrap_or_default();
        require(secrets.len() <= MAX_SECRETS, "secrets", format!("has more than {MAX_SECRETS} entries"))?;
        for (variable, name) in &secrets {
            let is_name = (1..=256).contains(&variable.len()) && !variable.contains(['=', '\0']);
            require(
                is_name,
                "secrets",
                "a variable's name must have 1 to 256 bytes, and no `=` or NUL character",
            )?;
            let field = format!("secrets.{variable}");
            require(!request.env.iter().any(|env| env.contains_key(variable)), &field, "is in `env` too")?;
            checked_name(&field, name.clone())?;
        }
        Ok(Self { asked, secrets, only_shared_secrets: false })
    }

    pub fn check_asked(rules: &Rules) -> Result<(), Refusal> {
        let RequestedEgress { allow, allow_internet } = &rules.asked;
        require(allow.len() <= MAX_ENTRIES, "egress.allow", format!("has more than {MAX_ENTRIES} entries"))?;
        for (index, entry) in allow.iter().enumerate() {
            check_entry(rules, entry, format!("egress.allow[{index}]"))?;
        }
        if *allow_internet && !(rules.host.allow_internet && rules.tenant.allow_internet) {
            let why = format!("it is off in {}", ceiling_name(rules.host.allow_internet));
            return Err(Refusal::EgressNotAllowed {
                field: "egress.allow_internet".into(),
                entry: "the internet".into(),
                why,
            });
        }
        Ok(())
    }
}

/// Checks `request` against the host's and the tenant's current ceilings, and returns the egress that it asks
/// for.
pub fn asked(request: EgressRequest, caller: &Caller, config: &Config) -> Result<RequestedEgress, Refusal> {
    let rules = caller.settings.egress.rules(config.egress.ceiling(), request.into());
    Access::check_asked(&rules).map(|()| rules.asked)
}

fn ceiling_name(host_allows: bool) -> &'static str {
    if host_allows { "the tenant's egress settings" } else { "[egress] in the host's config" }
}

fn check_entry(rules: &Rules, entry: &Entry, field: String) -> Result<(), Refusal> {
    let ceiling = ceiling_name(rules.host.admits(entry).is_ok());
    let mut why = match rules.admits(entry) {
        Ok(()) => {
            let is_ipv6 = matches!(entry.hosts, Hosts::Range(range) if range.0.addr().is_ipv6());
            return require(!is_ipv6, field, "sandboxes reach IPv6 hosts by name only");
        }
        Err(Reason::BeyondCeiling) => format!("it is beyond {ceiling}"),
        Err(reason) => reason.explanation().into(),
    };
    if let Hosts::Exactly(name) = &entry.hosts
        && let Some(other) = rules.suggest(&Host::Name(name.clone()), None)
    {
        why += &format!("; {other} is allowed");
    }
    Err(Refusal::EgressNotAllowed { field, entry: entry.to_string(), why })
}
