//! The audit log's entries, and the hash chain that links a node's. `docs/audit.md` describes both.

mod chain;
mod events;
mod nodes;
mod sandboxes;

use embercell_policy::Caller;
use embercell_types::tenancy::Role;
use embercell_types::time::DateTime;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

pub use self::chain::{Broken, Chain, Head};
pub use self::events::{ACTIONS, Refused};

/// Who did it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Actor {
    Key {
        key: Uuid,
        owner: String,
        role: Role,
    },
    /// A task, by naming an image to pull.
    Task {
        task: Uuid,
    },
    /// A long-lived sandbox, by the same.
    Sandbox {
        sandbox: Uuid,
    },
    /// The server, or root at the command line.
    Host,
    /// A caller with no valid key.
    Anonymous,
}

impl From<&Caller> for Actor {
    fn from(Caller { key, .. }: &Caller) -> Self {
        if key.id.is_nil() {
            Self::Host
        } else {
            Self::Key { key: key.id, owner: key.owner.clone(), role: key.role }
        }
    }
}

/// What happened, before it has its place in the chain.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub action: String,
    /// Whose admins can read it. Absent if only an operator can.
    pub tenant: Option<String>,
    pub actor: Actor,
    /// The id or name of what was acted on.
    pub subject: String,
    /// It has no fractions, which JSON tools do not all write alike.
    pub details: Value,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AuditEntry")]
pub struct Entry {
    pub node: String,
    /// From 1, with no gap.
    pub number: u64,
    #[schemars(with = "DateTime")]
    pub time: Timestamp,
    #[serde(flatten)]
    pub event: Event,
    pub previous_sha256: String,
    pub sha256: String,
}

/// An entry matches if it has all that is given.
#[derive(Debug, Clone, Default)]
pub struct Selection {
    pub node: Option<String>,
    pub tenant: Option<String>,
    pub action: Option<String>,
    pub since: Option<Timestamp>,
    pub oldest_first: bool,
}
