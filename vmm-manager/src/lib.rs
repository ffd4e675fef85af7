//! Embercell's host side, free of routes. Each module imports only those before it in this list:
//!
//! `util`, `request`, `record`, `tenancy`, `config`, `policy`, `assets`, `host`, `doctor`, `runtime`,
//! `sandbox`, `store`, `error`, `accounts`, `task`.

pub mod accounts;
pub mod assets;
pub mod config;
pub mod doctor;
pub mod error;
pub mod host;
pub mod policy;
pub mod record;
pub mod request;
pub mod runtime;
pub mod sandbox;
pub mod store;
pub mod task;
pub mod tenancy;
pub mod util;
