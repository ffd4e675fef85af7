//! Images: content-addressed, read-only roots, and the recipe of the one named `base`.

mod accounts;
pub mod base;
mod catalog;
pub mod digest;
pub mod error;
pub mod recipe;
pub mod shelf;

pub use accounts::{Account, Accounts};
pub use catalog::{Catalog, Image, ImageConfig};
