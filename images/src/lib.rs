//! An OCI image in, a content-addressed, read-only root out. `docs/images.md` describes the whole.
//!
//! Each module imports only those before it in this list: `error`, `rejection`, `digest`, `reference`,
//! `config`, `accounts`, `gauge`, `oci`, `source`, `signature`, `unpack`, `special_files`, `erofs`,
//! `shelf`, `depot`, `archive`, `import`, `recipe`, `base`.

mod accounts;
pub mod archive;
pub mod base;
mod config;
pub mod depot;
pub mod digest;
mod erofs;
pub mod error;
pub mod gauge;
pub mod import;
pub mod oci;
pub mod recipe;
pub mod reference;
pub mod rejection;
pub mod shelf;
pub mod signature;
pub mod source;
pub mod special_files;
mod unpack;

pub use accounts::{Account, Accounts};
pub use config::ImageConfig;
pub use depot::{Depot, Image};
