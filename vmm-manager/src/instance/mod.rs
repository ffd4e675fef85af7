//! One running microVM or gVisor sandbox, with its reservation, its egress and its reattach record.
//!
//! Tasks and long-lived sandboxes both start, reattach to and stop their guests through this module alone.

mod egress;
mod ending;
mod reattach;
mod running;
mod starting;

pub use self::egress::{EgressCounters, Gateway, GivenAddresses, Tokens};
pub use self::ending::{Ending, Verdict, WIND_DOWN};
pub use self::reattach::{Orphan, ReattachRecord};
pub use self::running::{DRAIN_LIMIT, FinalUsage, Instance};
pub use self::starting::{Instances, Lost, Resumption, Workload};
