//! Embercell's host side, free of routes. Each module imports only those before it in this list:
//!
//! `util`, `request`, `record`, `config`, `policy`, `assets`, `host`, `runtime`, `sandbox`, `store`, `task`.

pub mod assets;
pub mod config;
pub mod host;
pub mod policy;
pub mod record;
pub mod request;
pub mod runtime;
pub mod sandbox;
pub mod store;
pub mod task;
pub mod util;
