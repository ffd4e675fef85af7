//! A host that is a node of a fleet. `docs/fleet.md` describes the whole.

mod following;
mod joining;
mod locator;
mod member;
mod membership;
mod placer;
mod serving;
mod state;
mod sweeping;

pub use self::joining::{FleetNode, check_bucket};
pub use self::serving::answer_peer;
pub use self::state::Fleet;
