//! gVisor sandboxes. Each is a fresh `runsc run`, with the same agent and image as a microVM.

mod burst;
mod disk_throttle;
mod layout;
mod peak_memory;
mod runsc;
mod runtime;
mod spec;

pub use self::disk_throttle::DiskThrottle;
pub use self::layout::DISK;
pub use self::runsc::{PreparedRunsc, Runsc};
pub use self::runtime::{Gvisor, no_checkpoints};
