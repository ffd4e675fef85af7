//! Imports and builds of images, as callers ask for them over the API.

mod build;
mod jobs;

pub(crate) use self::jobs::ImportJobs;
pub use self::jobs::Imports;
