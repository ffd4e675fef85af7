//! Starts, saves and pools sandboxes on Firecracker and gVisor, and talks to the agent inside them.

pub mod assets;
pub mod baseline;
pub mod doctor;
pub mod guest;
pub mod machines;
pub mod network;
pub mod pool;
