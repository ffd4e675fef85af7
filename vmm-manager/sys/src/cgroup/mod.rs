//! The host's cgroups: `embercell/INSTANCE/SANDBOX`, outside the daemon's own, on cgroup v2 or v1.

mod group;
mod limits;
mod members;

pub use self::group::Cgroup;
pub use self::limits::{Limits, STALL_MARGIN_BYTES};
