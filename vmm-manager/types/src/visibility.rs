//! Who can see a task, a sandbox, a snapshot, an image or a secret, besides its owner and the admins.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::spelled_as_in_json;

/// With `tenant`, every key of the tenant can see it and start from it. None can change it or run commands in it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Visibility {
    #[default]
    Owner,
    Tenant,
}

spelled_as_in_json!(Visibility);

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VisibilityRequest {
    pub visibility: Visibility,
}

pub trait Owned {
    fn tenant(&self) -> &str;
    fn owner(&self) -> &str;
    fn visibility(&self) -> Visibility;

    fn is_shared(&self) -> bool {
        self.visibility() == Visibility::Tenant
    }

    /// Whether `owner`, who is in the same tenant, can use this by name. A name never resolves to another
    /// owner's private thing, even for an admin.
    fn is_usable_by(&self, owner: &str) -> bool {
        self.owner() == owner || self.is_shared()
    }

    /// Whether two things with the same name and tenant conflict. Each owner may use a name once, and only
    /// one thing with that name may be shared.
    fn clashes_with(&self, other: &Self) -> bool {
        self.owner() == other.owner() || (self.is_shared() && other.is_shared())
    }
}

/// Picks what a name refers to for `owner`, among the tenant's things with that name: their own, or else the
/// shared one.
pub fn resolve_name<T: Owned>(owner: &str, candidates: Vec<T>) -> Option<T> {
    candidates.into_iter().filter(|one| one.is_usable_by(owner)).min_by_key(|one| one.owner() != owner)
}

#[macro_export]
macro_rules! owned_by_fields {
    ($($name:ty),*) => {$(
        impl $crate::visibility::Owned for $name {
            fn tenant(&self) -> &str {
                &self.tenant
            }

            fn owner(&self) -> &str {
                &self.owner
            }

            fn visibility(&self) -> Visibility {
                self.visibility
            }
        }
    )*};
}
pub use owned_by_fields;
