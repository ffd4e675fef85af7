//! Tenants and keys, as callers spell and see them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::request::{Object, ResourceRequest, Tier, spelled_as_in_json};

/// Ordered from the least to the most powerful.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub id: Uuid,
    pub tenant: String,
    pub owner: String,
    pub role: Role,
    /// The loosest tier that it may ask for.
    pub tier_floor: Tier,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
}

impl Key {
    pub fn is_valid_at(&self, time: Timestamp) -> bool {
        self.revoked_at.is_none() && self.expires_at.is_none_or(|expiry| time < expiry)
    }
}

/// The one time that the secret is shown. No `Debug`, so that it cannot reach a log.
#[derive(Serialize, Deserialize)]
pub struct NewKey {
    #[serde(flatten)]
    pub details: Key,
    pub key: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyRequest {
    pub tenant: Option<String>,
    pub owner: Option<String>,
    pub role: Option<Role>,
    pub tier_floor: Option<Tier>,
    pub ttl_seconds: Option<u32>,
}

/// An absent quota falls back to the config's, and then to none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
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

    /// A quota of zero that would shut the tenant out for good, which is what revoking its keys is for.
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

/// What the operator has decided for one tenant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TenantSettings {
    pub allow_root: bool,
    pub quotas: Quotas,
    /// For a request that is silent.
    pub default_resources: ResourceRequest,
    /// No task gets a size beyond these.
    pub max_resources: ResourceRequest,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantRequest {
    pub name: Option<String>,
    pub allow_root: Option<bool>,
    pub quotas: Option<Object<Quotas>>,
    pub default_resources: Option<Object<ResourceRequest>>,
    pub max_resources: Option<Object<ResourceRequest>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tenant {
    pub name: String,
    pub created_at: Timestamp,
    #[serde(flatten)]
    pub settings: TenantSettings,
    /// Of its finished tasks and its uploads.
    pub stored_bytes: u64,
}
