//! The API's requests and records for tenants, keys and secrets.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::egress::entry::{Entry, Range};
use crate::egress::rules::{Ceiling, RequestedEgress, Rules, covering};
use crate::request::{Object, ResourceRequest, Tier};
use crate::spelled_as_in_json;
use crate::time::DateTime;
use crate::visibility::{Visibility, owned_by_fields};

/// Ordered from the least to the most powerful.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Reads the host's status and metrics, and nothing else.
    Monitor,
    /// Reads its owner's tasks.
    ReadOnly,
    /// Runs and manages its owner's tasks.
    #[default]
    User,
    /// Manages all tasks and keys of its tenant.
    Admin,
    /// Manages everything, in every tenant.
    Operator,
}

spelled_as_in_json!(Role);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Key {
    pub id: Uuid,
    pub tenant: String,
    pub owner: String,
    pub role: Role,
    /// The loosest tier that it may ask for.
    pub tier_floor: Tier,
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    #[schemars(with = "Option<DateTime>")]
    pub expires_at: Option<Timestamp>,
    #[schemars(with = "Option<DateTime>")]
    pub revoked_at: Option<Timestamp>,
}

impl Key {
    pub fn is_valid_at(&self, time: Timestamp) -> bool {
        self.revoked_at.is_none() && self.expires_at.is_none_or(|expiry| time < expiry)
    }
}

/// The one time that the secret is shown.
// No `Debug`, so that it cannot reach a log.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewKey {
    #[serde(flatten)]
    pub details: Key,
    pub key: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyRequest {
    pub tenant: Option<String>,
    pub owner: Option<String>,
    pub role: Option<Role>,
    pub tier_floor: Option<Tier>,
    pub ttl_seconds: Option<u32>,
}

/// An absent quota falls back to the config's, and then to none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Quotas {
    pub running_tasks: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub queued_tasks: Option<u32>,
    pub requests_per_second: Option<u32>,
    pub stored_mib: Option<u32>,
}

impl Quotas {
    pub fn or(self, other: Self) -> Self {
        Self {
            running_tasks: self.running_tasks.or(other.running_tasks),
            cpus: self.cpus.or(other.cpus),
            memory_mib: self.memory_mib.or(other.memory_mib),
            queued_tasks: self.queued_tasks.or(other.queued_tasks),
            requests_per_second: self.requests_per_second.or(other.requests_per_second),
            stored_mib: self.stored_mib.or(other.stored_mib),
        }
    }

    /// Returns the name of a quota that is zero and so would lock the tenant out. Revoking its keys is the
    /// way to do that.
    pub fn impossible(&self) -> Option<&'static str> {
        let named = [
            ("running_tasks", self.running_tasks),
            ("cpus", self.cpus),
            ("memory_mib", self.memory_mib),
            ("requests_per_second", self.requests_per_second),
            ("stored_mib", self.stored_mib),
        ];
        named.into_iter().find(|(_, quota)| *quota == Some(0)).map(|(name, _)| name)
    }
}

/// A tenant's own ceiling. It can only narrow the host's, which applies as well.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TenantEgress {
    pub allow: Option<Vec<Entry>>,
    pub allow_internet: Option<bool>,
    pub allow_private: Option<Vec<Entry>>,
    pub deny: Option<Vec<Range>>,
}

impl TenantEgress {
    /// Returns the tenant's ceiling, taking absent settings from the host's. A tenant with its own `allow`
    /// list is meant to reach nothing else, so it inherits only the private exceptions that are on that list.
    pub fn under(&self, host: &Ceiling) -> Ceiling {
        let Self { allow, allow_internet, allow_private, deny } = self.clone();
        let inherited = match &allow {
            None => host.clone(),
            Some(listed) => {
                let within = |inner: &[Entry], outer: &[Entry]| -> Vec<Entry> {
                    inner
                        .iter()
                        .flat_map(Entry::parts)
                        .filter(|part| covering(outer, part).is_some())
                        .collect()
                };
                let allow_private =
                    [within(listed, &host.allow_private), within(&host.allow_private, listed)].concat();
                Ceiling { allow_private, ..Ceiling::default() }
            }
        };
        Ceiling {
            allow: allow.unwrap_or(inherited.allow),
            allow_internet: allow_internet.unwrap_or(inherited.allow_internet),
            allow_private: allow_private.unwrap_or(inherited.allow_private),
            deny: deny.unwrap_or_default(),
        }
    }

    pub fn rules(&self, host: Ceiling, asked: RequestedEgress) -> Rules {
        Rules { tenant: self.under(&host), host, asked }
    }
}

/// What the operator has decided for one tenant.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TenantSettings {
    pub allow_root: bool,
    pub quotas: Quotas,
    /// For a request that is silent.
    pub default_resources: ResourceRequest,
    /// No task gets a size beyond these.
    pub max_resources: ResourceRequest,
    #[serde(default)]
    pub egress: TenantEgress,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TenantRequest {
    pub name: Option<String>,
    pub allow_root: Option<bool>,
    pub quotas: Option<Object<Quotas>>,
    pub default_resources: Option<Object<ResourceRequest>>,
    pub max_resources: Option<Object<ResourceRequest>>,
    pub egress: Option<Object<TenantEgress>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Tenant {
    pub name: String,
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    #[serde(flatten)]
    pub settings: TenantSettings,
    /// Of its finished tasks, its sandboxes, its snapshots, its uploads and its images.
    pub stored_bytes: u64,
}

/// All of a secret but its value.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Secret {
    pub name: String,
    pub tenant: String,
    pub owner: String,
    #[serde(default)]
    pub visibility: Visibility,
    pub hosts: Vec<Entry>,
    pub header: String,
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    #[schemars(with = "DateTime")]
    pub updated_at: Timestamp,
}

// No `Debug`, so that the value cannot reach a log.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRequest {
    pub name: Option<String>,
    pub tenant: Option<String>,
    pub hosts: Option<Vec<Entry>>,
    pub header: Option<String>,
    pub value: Option<String>,
    /// The default is `tenant` for an admin's new secret, and `owner` for a user's. A replaced one keeps its own.
    pub visibility: Option<Visibility>,
}

owned_by_fields!(Secret);
