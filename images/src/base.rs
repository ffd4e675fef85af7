//! The `base` image: the host's distribution with bash, Python, git and curl.

use std::io;
use std::process::Command;

use tempfile::TempDir;

use crate::catalog::{Catalog, Image};
use crate::recipe::{Recipe, Runner};

pub const NAME: &str = "base";

const CONFIG: &str = include_str!("../base/config.json");

pub const RECIPE: Recipe = Recipe {
    files: &[
        ("bootstrap.sh", include_str!("../bootstrap.sh")),
        ("base/build.sh", include_str!("../base/build.sh")),
        ("base/config.json", CONFIG),
    ],
    packages: &["mmdebstrap", "erofs-utils"],
};

/// The image, if it was built from this recipe.
pub fn current(catalog: &Catalog) -> io::Result<Option<Image>> {
    Ok(catalog.get(NAME)?.filter(|image| image.origin() == RECIPE.digest()))
}

pub fn build(catalog: &Catalog, run: Runner) -> io::Result<Image> {
    catalog.add(NAME, serde_json::from_str(CONFIG)?, RECIPE.digest(), run, |tree| {
        let scripts = TempDir::new_in(tree.parent().unwrap_or(tree))?;
        RECIPE.unpack(scripts.path())?;
        run(Command::new(scripts.path().join("base/build.sh")).arg(tree))
    })
}
