//! Who is asking, and what their role lets them reach.

use embercell_types::request::Tier;
use embercell_types::tenancy::{Key, Role, TenantSettings};
use embercell_types::visibility::{Owned, resolve_name};
use jiff::Timestamp;
use uuid::Uuid;

use crate::refusal::Refusal;

/// A valid key, and what the operator has decided for its tenant.
#[derive(Debug, Clone)]
pub struct Caller {
    pub key: Key,
    pub settings: TenantSettings,
    /// True if another node forwarded the request here, after counting it against the rate limit and choosing
    /// this node for it.
    pub was_forwarded: bool,
    /// For the log lines of the work that the request starts.
    pub request_id: Option<Box<str>>,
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

    /// Whether `thing` is in this scope, or is shared with the scope's tenant.
    pub fn shows(&self, thing: &impl Owned) -> bool {
        self.contains(thing.tenant(), thing.owner()) || (thing.is_shared() && self.has_tenant(thing.tenant()))
    }
}

impl Caller {
    pub fn new(key: Key, settings: TenantSettings) -> Self {
        Self { key, settings, was_forwarded: false, request_id: None }
    }

    /// The caller for root on the host. It has every right, because root can write the database anyway.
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

    /// The things that the caller can see and change. It can also see those that are shared with its tenant.
    pub fn scope(&self) -> Scope<'_> {
        let Scope { tenant, owner } = self.own();
        Scope {
            tenant: tenant.filter(|_| self.key.role < Role::Operator),
            owner: owner.filter(|_| self.key.role < Role::Admin),
        }
    }

    /// Only the things of the caller's own owner, whatever its role.
    pub fn own(&self) -> Scope<'_> {
        Scope { tenant: Some(&self.key.tenant), owner: Some(&self.key.owner) }
    }

    pub fn require_role(&self, needed: Role) -> Result<(), Refusal> {
        if self.key.role >= needed { Ok(()) } else { Err(Refusal::RoleTooLow { needed }) }
    }

    pub fn controls(&self, thing: &impl Owned) -> bool {
        self.scope().contains(thing.tenant(), thing.owner())
    }

    /// Checks that the caller may change `thing`, which it can already see.
    pub fn require_control(&self, thing: &impl Owned) -> Result<(), Refusal> {
        self.require_role(Role::User)?;
        if self.controls(thing) { Ok(()) } else { Err(Refusal::NotOwner) }
    }

    /// Picks among things with the same name: `owner`'s if that is given, or else the caller's own or the
    /// shared one. If there is only one, an admin need not name its owner.
    pub fn pick<T: Owned>(&self, mut candidates: Vec<T>, owner: Option<&str>) -> Result<Option<T>, Refusal> {
        candidates.retain(|one| self.scope().shows(one) && owner.is_none_or(|owner| one.owner() == owner));
        if candidates.windows(2).all(|pair| pair[0].owner() == pair[1].owner()) {
            return Ok(candidates.into_iter().next());
        }
        let meant = resolve_name(&self.key.owner, candidates);
        meant
            .map(Some)
            .ok_or_else(|| Refusal::invalid("owner", "is required, because several owners have that name"))
    }

    /// Checks that the caller may see statistics that cover all tenants.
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
