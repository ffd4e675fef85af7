//! The files that list an archive's images.

use serde::Deserialize;

pub const INDEX: &str = "index.json";
pub const DOCKER_MANIFEST: &str = "manifest.json";

/// One image in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DockerEntry {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}
