//! Embercell's host side, free of routes. Each module imports only those before it in this list:
//!
//! `util`, `key_file`, `events`, `request`, `record`, `lasting`,
//! `metrics`, `receipt`, `image`, `tenancy`, `usage`, `config`, `policy`, `audit`, `assets`, `catalog`, `host`,
//! `doctor`, `network`, `runtime`, `egress`, `sandbox`, `pool`, `baseline`, `store`, `error`, `accounts`,
//! `secrets`, `registry`, `library`, `task`, `backup`.

pub mod accounts;
pub mod assets;
pub mod audit;
pub mod backup;
pub mod baseline;
pub mod catalog;
pub mod config;
pub mod doctor;
pub mod egress;
pub mod error;
pub mod host;
pub mod image;
mod kernel_waits;
mod key_file;
pub mod lasting;
pub mod library;
pub mod metrics;
pub mod network;
pub mod policy;
pub mod pool;
pub mod receipt;
pub mod record;
mod registry;
pub mod request;
pub mod runtime;
pub mod sandbox;
pub mod secrets;
pub mod store;
pub mod task;
pub mod tenancy;
pub mod usage;
pub mod util;
