//! Who is asking, and what their role lets them reach.

use jiff::Timestamp;
use uuid::Uuid;

use super::refusal::Refusal;
use crate::request::Tier;
use crate::tenancy::{Key, Role, TenantSettings};

/// A valid key, and what the operator has decided for its tenant.
#[derive(Debug, Clone)]
pub struct Caller {
    pub key: Key,
    pub settings: TenantSettings,
    /// Another node has counted this request, and chosen this one for it.
    pub was_sent_on: bool,
}

/// The things that a query may touch. `None` means any.
#[derive(Debug, Clone, Copy)]
pub struct Scope<'a> {
    pub tenant: Option<&'a str>,
    pub owner: Option<&'a str>,
}

impl Scope<'_> {
    pub fn has_tenant(&self, tenant: &str) -> bool {
        self.tenant.is_none_or(|own| own == tenant)
    }

    pub fn contains(&self, tenant: &str, owner: &str) -> bool {
        self.has_tenant(tenant) && self.owner.is_none_or(|own| own == owner)
    }
}

impl Caller {
    pub fn new(key: Key, settings: TenantSettings) -> Self {
        Self { key, settings, was_sent_on: false }
    }

    /// Root on the host, who can write the database anyway.
    pub fn host() -> Self {
        let key = Key {
            id: Uuid::nil(),
            tenant: "default".into(),
            owner: "default".into(),
            role: Role::Operator,
            tier_floor: Tier::Trusted,
            created_at: Timestamp::UNIX_EPOCH,
            expires_at: None,
            revoked_at: None,
        };
        Self::new(key, TenantSettings::default())
    }

    /// What exists, as far as this caller can tell.
    pub fn scope(&self) -> Scope<'_> {
        let Scope { tenant, owner } = self.own();
        Scope {
            tenant: tenant.filter(|_| self.key.role < Role::Operator),
            owner: owner.filter(|_| self.key.role < Role::Admin),
        }
    }

    /// Its owner's things alone, whatever its role.
    pub fn own(&self) -> Scope<'_> {
        Scope { tenant: Some(&self.key.tenant), owner: Some(&self.key.owner) }
    }

    pub fn require_role(&self, needed: Role) -> Result<(), Refusal> {
        if self.key.role >= needed { Ok(()) } else { Err(Refusal::RoleTooLow { needed }) }
    }

    /// For figures that tell of all tenants together.
    pub fn require_oversight(&self) -> Result<(), Refusal> {
        if self.key.role == Role::Monitor { Ok(()) } else { self.require_role(Role::Operator) }
    }

    pub fn require_tier(&self, tier: Tier) -> Result<(), Refusal> {
        let floor = self.key.tier_floor;
        if tier <= floor {
            Ok(())
        } else {
            Err(Refusal::TierNotAllowed { tier, limited_by: "this key", floor })
        }
    }
}
