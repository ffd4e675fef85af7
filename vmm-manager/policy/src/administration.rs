//! The keys, tenant settings and secrets that a caller may make.

use embercell_types::egress::rules::Ceiling;
use embercell_types::egress::secret;
use embercell_types::request::Object;
use embercell_types::tenancy::{Key, KeyRequest, Role, Secret, SecretRequest, TenantRequest, TenantSettings};
use embercell_types::visibility::Visibility;
use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;

use crate::caller::Caller;
use crate::refusal::{Refusal, checked_name, require};

/// The limit on a tenant's egress entries, which are read on every request.
const MAX_TENANT_ENTRIES: usize = 1024;
const MAX_SECRET_HOSTS: usize = 64;

impl Caller {
    /// Validates `request` and returns the new key's record. An admin cannot create a key with more rights or
    /// a later expiry than their own.
    pub fn admit_key(&self, request: KeyRequest, id: Uuid, now: Timestamp) -> Result<Key, Refusal> {
        self.require_role(Role::Admin)?;
        require(request.ttl_seconds != Some(0), "ttl_seconds", "must be at least 1")?;
        let mut key = Key {
            id,
            tenant: checked_name("tenant", request.tenant.unwrap_or(self.key.tenant.clone()))?,
            owner: checked_name("owner", request.owner.unwrap_or("default".into()))?,
            role: request.role.unwrap_or_default(),
            tier_floor: request.tier_floor.unwrap_or_default(),
            created_at: now,
            expires_at: request.ttl_seconds.map(|seconds| now + SignedDuration::from_secs(seconds.into())),
            revoked_at: None,
        };
        if self.key.role < Role::Operator {
            let is_within_tenant = key.tenant == self.key.tenant && key.role != Role::Monitor;
            self.require_role(if is_within_tenant { key.role } else { Role::Operator })?;
            self.require_tier(key.tier_floor)?;
            key.expires_at = key.expires_at.into_iter().chain(self.key.expires_at).min();
        }
        Ok(key)
    }

    /// Validates `request`, and returns the tenant's name, if given, and its settings.
    pub fn admit_tenant(&self, request: TenantRequest) -> Result<(Option<String>, TenantSettings), Refusal> {
        self.require_role(Role::Operator)?;
        let Object(quotas) = request.quotas.unwrap_or_default();
        if let Some(name) = quotas.impossible() {
            return Err(Refusal::invalid(format!("quotas.{name}"), "must be at least 1"));
        }
        let [Object(default_resources), Object(max_resources)] =
            [request.default_resources, request.max_resources].map(Option::unwrap_or_default);
        for ((name, default), (_, max)) in default_resources.named().into_iter().zip(max_resources.named()) {
            require(max != Some(0), format!("max_resources.{name}"), "must be at least 1")?;
            require(
                max.is_none() || default <= max,
                format!("default_resources.{name}"),
                "is above max_resources",
            )?;
        }
        let Object(egress) = request.egress.unwrap_or_default();
        let own = egress.under(&Ceiling::default());
        let entries = own.allow.len() + own.allow_private.len() + own.deny.len();
        require(
            entries <= MAX_TENANT_ENTRIES,
            "egress",
            format!("has more than {MAX_TENANT_ENTRIES} entries"),
        )?;
        if let Some((list, mistake)) = own.mistakes().next() {
            return Err(Refusal::invalid(format!("egress.{list}"), mistake));
        }
        let settings = TenantSettings {
            allow_root: request.allow_root.unwrap_or(false),
            quotas,
            default_resources,
            max_resources,
            egress,
        };
        Ok((request.name.map(|name| checked_name("name", name)).transpose()?, settings))
    }

    /// Validates `request`, and returns the secret's record and its value. The code that calls this must
    /// check access to the secret's tenant.
    pub fn admit_secret(&self, request: SecretRequest, now: Timestamp) -> Result<(Secret, String), Refusal> {
        self.require_role(Role::User)?;
        let name =
            checked_name("name", request.name.ok_or_else(|| Refusal::invalid("name", "is required"))?)?;
        let hosts = request.hosts.unwrap_or_default();
        let count = format!("must have 1 to {MAX_SECRET_HOSTS} entries");
        require((1..=MAX_SECRET_HOSTS).contains(&hosts.len()), "hosts", count)?;
        for (index, host) in hosts.iter().enumerate() {
            secret::check_host(host)
                .map_err(|problem| Refusal::invalid(format!("hosts[{index}]"), problem))?;
        }
        let header = request.header.unwrap_or("Authorization".into());
        let value = request.value.unwrap_or_default();
        secret::check_header(&header).map_err(|problem| Refusal::invalid("header", problem))?;
        secret::check_value(&value).map_err(|problem| Refusal::invalid("value", problem))?;
        let tenant = request.tenant.unwrap_or(self.key.tenant.clone());
        let owner = self.key.owner.clone();
        let usual = if self.key.role >= Role::Admin { Visibility::Tenant } else { Visibility::Owner };
        let visibility = request.visibility.unwrap_or(usual);
        Ok((
            Secret { name, tenant, owner, visibility, hosts, header, created_at: now, updated_at: now },
            value,
        ))
    }
}
