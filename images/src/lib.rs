//! An OCI image in, a content-addressed, read-only root out. `docs/images.md` describes the whole.
//!
//! Each module imports only those before it in this list: `error`, `rejection`, `digest`, `reference`,
//! `config`, `accounts`, `progress`, `oci`, `source`, `signature`, `unpack`, `special_files`, `erofs`,
//! `content_dir`, `image_store`, `archive`, `import`, `recipe`, `base`.

mod accounts;
pub mod archive;
pub mod base;
mod config;
pub mod content_dir;
pub mod digest;
mod erofs;
pub mod error;
pub mod image_store;
pub mod import;
pub mod oci;
pub mod progress;
pub mod recipe;
pub mod reference;
pub mod rejection;
pub mod signature;
pub mod source;
pub mod special_files;
mod unpack;

pub use accounts::{Account, Accounts};
pub use config::ImageConfig;
pub use image_store::{Image, ImageStore};
