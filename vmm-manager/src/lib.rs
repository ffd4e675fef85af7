//! Embercell's host side, free of routes.

pub mod accounts;
pub mod backup;
pub mod capacity;
pub mod deadline;
pub mod egress;
pub mod error;
pub mod library;
pub mod metrics;
pub mod move_in;
pub mod nodes;
pub mod peers;
pub mod receipt;
pub mod registry;
pub mod secrets;
pub mod task;
pub mod turns;
