//! The thresholds that the parts of the memory guard share.

use std::time::Duration;

pub const MIB: u64 = 1 << 20;
/// After a kill, the use must grow by this much before the next, because files keep their memory.
pub const STEP_BYTES: u64 = 24 * MIB;
/// A few system calls take this long only when the agent is kept from the CPU.
pub const SLOW: Duration = Duration::from_millis(250);
