//! The `base` image: the host's distribution with bash, Python, git and curl.

use std::io;
use std::process::Command;

use tempfile::TempDir;

use crate::gauge::{Gauge, Limits};
use crate::recipe::{Recipe, Runner};
use crate::{Depot, Image, ImageConfig, digest, import};

pub const NAME: &str = "base";

const CONFIG: &str = include_str!("../base/config.json");

pub const RECIPE: Recipe = Recipe {
    files: &[
        ("bootstrap.sh", include_str!("../bootstrap.sh")),
        ("base/build.sh", include_str!("../base/build.sh")),
        ("base/config.json", CONFIG),
    ],
    packages: &["mmdebstrap"],
};

/// Whether the image was built from this recipe.
pub fn is_current(image: &Image) -> bool {
    image.recipe() == Some(&RECIPE.digest())
}

pub fn build(depot: &Depot, run: Runner) -> io::Result<Image> {
    let (staging, config) = (depot.stage()?, serde_json::from_str::<ImageConfig>(CONFIG)?);
    let scripts = TempDir::new_in(staging.path())?;
    RECIPE.unpack(scripts.path())?;
    run(Command::new(scripts.path().join("base/build.sh")).arg(staging.tree()))?;
    drop(scripts);
    let disk = staging.pack(&Gauge::new(Limits::NONE, Default::default()))?;
    let digest = import::digest_of_root(&format!("disk {}", digest::of_file(&disk)?), &config)?;
    staging.publish(&digest, config, Vec::new(), Some(RECIPE.digest()))
}
