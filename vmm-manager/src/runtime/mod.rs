//! Starts, confines and destroys the machines that sandboxes run in.

mod cgroup;
mod console;
mod events;
pub mod firecracker;
mod site;
mod socket;
mod uids;

pub use site::Sites;
