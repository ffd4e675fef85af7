//! The images that a host can run, by name.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::accounts::Accounts;
use crate::digest;
use crate::error::Doing;
use crate::recipe::Runner;
use crate::shelf::{Entry, Shelf};

const TREE: &str = "root";
const EROFS: &str = "root.erofs";

/// What a process gets unless its request says otherwise.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ImageConfig {
    pub user: String,
    pub workdir: String,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Manifest {
    config: ImageConfig,
    accounts: Accounts,
    erofs_sha256: String,
    /// Identifies what the image was made from.
    origin: String,
}

#[derive(Debug, Clone)]
pub struct Image(Entry<Manifest>);

impl Image {
    /// Covers the files and the config.
    pub fn digest(&self) -> String {
        format!("sha256:{}", self.0.id)
    }

    pub fn config(&self) -> &ImageConfig {
        &self.0.manifest.config
    }

    pub fn accounts(&self) -> &Accounts {
        &self.0.manifest.accounts
    }

    pub fn tree(&self) -> PathBuf {
        self.0.folder.join(TREE)
    }

    pub fn erofs(&self) -> PathBuf {
        self.0.folder.join(EROFS)
    }

    pub(crate) fn origin(&self) -> &str {
        &self.0.manifest.origin
    }
}

#[derive(Debug, Clone)]
pub struct Catalog(Shelf);

impl Catalog {
    pub fn new(assets_dir: &Path) -> Self {
        Self(Shelf::new(assets_dir.join("images")))
    }

    pub fn get(&self, name: &str) -> io::Result<Option<Image>> {
        Ok(self.0.get(name)?.map(Image))
    }

    pub fn by_digest(&self, digest: &str) -> io::Result<Option<Image>> {
        Ok(self.0.by_id(digest.trim_start_matches("sha256:"))?.map(Image))
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        self.0.names()
    }

    /// Adds the tree that `fill` makes at the path it is given.
    pub(crate) fn add(
        &self,
        name: &str,
        config: ImageConfig,
        origin: String,
        run: Runner,
        fill: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<Image> {
        let staging = self.0.stage()?;
        let (tree, erofs) = (staging.path().join(TREE), staging.path().join(EROFS));
        fill(&tree)?;
        // Uncompressed, so that guests read it without spending CPU.
        run(Command::new("mkfs.erofs").arg("--quiet").arg(&erofs).arg(&tree))?;
        fs::set_permissions(&erofs, Permissions::from_mode(0o444))?;
        nix::unistd::syncfs(File::open(&tree)?).at("sync", &tree)?;
        let accounts = Accounts::read(&tree)?;
        let manifest = Manifest { config, accounts, erofs_sha256: digest::of_file(&erofs)?, origin };
        staging.publish(name, manifest).map(Image)
    }
}
