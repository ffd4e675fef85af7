//! gVisor sandboxes. Each is a fresh `runsc run`, with the same agent and image as a microVM.

mod burst;
mod governor;
mod layout;
mod peak_memory;
mod runsc;
mod runtime;
mod spec;

pub use self::governor::Governor;
pub use self::layout::DISK;
pub use self::runsc::{PreparedRunsc, Runsc};
pub use self::runtime::{Gvisor, no_checkpoints};
