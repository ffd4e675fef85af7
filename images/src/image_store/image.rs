//! An image in the image store.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use embercell_sys::error::{IoContext, unless_missing};
use embercell_types::accounts::Accounts;
use embercell_types::digest::Digest;
use embercell_types::image::{NamedImage, Provenance};
use embercell_types::image_config::ImageConfig;
use embercell_types::oci::Blob;
use embercell_types::request::Tier;
use embercell_types::time::now;
use embercell_types::visibility::Visibility;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(super) const TREE: &str = "root";
pub(super) const EROFS: &str = "root.erofs";
pub(super) const MANIFEST: &str = "manifest.json";
/// The entries of an image's folder from which another store can rebuild the rest.
pub const PORTABLE: [&str; 2] = [MANIFEST, TREE];

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub edition: Uuid,
    pub config: ImageConfig,
    pub accounts: Accounts,
    pub layers: Vec<Blob>,
    pub size_bytes: u64,
    /// The digest of the recipe that built the image, if any.
    pub recipe: Option<String>,
}

impl Manifest {
    pub fn read(folder: &Path) -> io::Result<Self> {
        let path = folder.join(MANIFEST);
        serde_json::from_slice(&fs::read(&path).at("read", &path)?).at("understand", &path)
    }
}

#[derive(Debug)]
pub(super) struct OpenImage {
    digest: Digest,
    folder: PathBuf,
    manifest: Manifest,
    _lock: File,
}

/// An open image. No process garbage-collects the image while this handle or a clone of it exists.
#[derive(Debug, Clone)]
pub struct Image(pub(super) Arc<OpenImage>);

/// Takes a shared lock on `folder`. Returns `None` if the folder is missing, or was removed during the wait.
pub(super) fn lock_folder_shared(folder: &Path) -> io::Result<Option<File>> {
    let Some(lock) = unless_missing(File::open(folder)).at("open", folder)? else { return Ok(None) };
    lock.lock_shared().at("lock", folder)?;
    let inode = lock.metadata()?.ino();
    Ok(folder.metadata().is_ok_and(|now| now.ino() == inode).then_some(lock))
}

impl Image {
    /// Returns a catalog record for this image under `name`, with the fewest rights.
    pub fn named(&self, name: String, provenance: Provenance) -> NamedImage {
        NamedImage {
            name,
            digest: self.digest().clone(),
            tenant: None,
            owner: None,
            visibility: Visibility::Tenant,
            tier_floor: Tier::Untrusted,
            allow_root: false,
            provenance,
            created_at: now(),
            size_bytes: self.size_bytes(),
            stored_bytes: self.stored_bytes(),
            config: self.config().clone(),
            layers: self.layers().to_vec(),
        }
    }

    pub(super) fn open(folder: PathBuf, digest: &Digest) -> io::Result<Option<Self>> {
        let Some(lock) = lock_folder_shared(&folder)? else { return Ok(None) };
        let manifest = Manifest::read(&folder)?;
        Ok(Some(Self(Arc::new(OpenImage { digest: digest.clone(), folder, manifest, _lock: lock }))))
    }

    /// The digest covers both the files and the config.
    pub fn digest(&self) -> &Digest {
        &self.0.digest
    }

    /// Distinguishes two imports of one digest. They have the same files, but their disks' blocks differ.
    pub fn import_id(&self) -> Uuid {
        self.0.manifest.edition
    }

    pub fn config(&self) -> &ImageConfig {
        &self.0.manifest.config
    }

    pub fn accounts(&self) -> &Accounts {
        &self.0.manifest.accounts
    }

    pub fn layers(&self) -> &[Blob] {
        &self.0.manifest.layers
    }

    /// The size of the unpacked image.
    pub fn size_bytes(&self) -> u64 {
        self.0.manifest.size_bytes
    }

    /// The disk space for the tree, the EROFS disk and the layers, counted as if no layer were shared.
    pub fn stored_bytes(&self) -> u64 {
        2 * self.size_bytes() + self.layers().iter().map(|layer| layer.size).sum::<u64>()
    }

    /// The folder that holds all of the image's files.
    pub fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub fn tree(&self) -> PathBuf {
        self.0.folder.join(TREE)
    }

    pub fn erofs(&self) -> PathBuf {
        self.0.folder.join(EROFS)
    }

    pub(crate) fn recipe(&self) -> Option<&str> {
        self.0.manifest.recipe.as_deref()
    }
}
