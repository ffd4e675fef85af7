//! Embercell's host side, free of routes. Each module imports only those before it in this list:
//!
//! `util`, `events`, `request`, `record`, `tenancy`, `config`, `policy`, `assets`, `host`, `doctor`,
//! `network`, `runtime`, `egress`, `sandbox`, `pool`, `baseline`, `store`, `error`, `accounts`, `secrets`, `task`.

pub mod accounts;
pub mod assets;
pub mod baseline;
pub mod config;
pub mod doctor;
pub mod egress;
pub mod error;
mod events;
pub mod host;
pub mod network;
pub mod policy;
pub mod pool;
pub mod record;
pub mod request;
pub mod runtime;
pub mod sandbox;
pub mod secrets;
pub mod store;
pub mod task;
pub mod tenancy;
pub mod util;
