//! An image in the making. It appears in its depot whole or not at all.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use embercell_sys::error::Doing;
use embercell_types::digest::Digest;
use embercell_types::image_config::ImageConfig;
use embercell_types::oci::{Blob, Stage};
use tempfile::TempDir;
use uuid::Uuid;

use super::image::{self, Manifest};
use super::{EROFS, Image, ImageStore, LAYERS, MANIFEST, ROOTS, STAGING, TREE};
use crate::erofs;
use crate::progress::{self, ImportProgress, Limits};

/// Each further try means that a collection came at just the wrong moment.
const TRIES: usize = 10;

/// Dropping it removes it.
pub struct Staging {
    image_store: ImageStore,
    folder: TempDir,
    _lock: File,
}

impl ImageStore {
    /// Also clears what a killed process left.
    pub fn stage(&self) -> io::Result<Staging> {
        self.make_folders()?;
        self.clear_staging()?;
        let parent = self.folder.join(STAGING);
        for _ in 0..TRIES {
            let private = Permissions::from_mode(0o700);
            let folder = tempfile::Builder::new().prefix("").permissions(private).tempdir_in(&parent);
            let folder = folder.at("write in", &parent)?;
            if let Some(lock) = image::hold(folder.path())? {
                fs::create_dir(folder.path().join(LAYERS))?;
                return Ok(Staging { image_store: self.clone(), folder, _lock: lock });
            }
        }
        Err(io::ErrorKind::ResourceBusy).at("write in", &parent)
    }
}

impl Staging {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn tree(&self) -> PathBuf {
        self.path().join(TREE)
    }

    pub(crate) fn layer(&self, digest: &Digest) -> PathBuf {
        self.path().join(LAYERS).join(digest.hex())
    }

    /// Returns whether the depot had the layer.
    pub(crate) fn borrow_layer(&self, blob: &Blob) -> bool {
        let shared = self.image_store.shared_layer(&blob.digest);
        shared.metadata().is_ok_and(|found| found.len() == blob.size)
            && fs::hard_link(shared, self.layer(&blob.digest)).is_ok()
    }

    /// Makes the disk from the tree, and returns its path.
    pub(crate) fn pack(&self, progress: &ImportProgress) -> io::Result<PathBuf> {
        progress.enter(Stage::Packing);
        progress::check_room(progress.stored_bytes(), self.path())?;
        std::thread::scope(|scope| {
            // The tree is written out meanwhile, which leaves less for the sync that counts.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || self.sync());
            let disk = self.path().join(EROFS);
            erofs::pack(&self.tree(), &disk, progress).map(|()| disk)
        })
    }

    fn sync(&self) -> io::Result<()> {
        rustix::fs::syncfs(File::open(self.path())?).at("sync", self.path())
    }

    /// For once it is packed. If the depot has come to have `digest` meanwhile, that one stays.
    pub(crate) fn publish(
        self,
        digest: &Digest,
        config: ImageConfig,
        layers: Vec<Blob>,
        recipe: Option<String>,
    ) -> io::Result<Image> {
        let (accounts, size_bytes) =
            (crate::accounts::read(&self.tree())?, self.path().join(EROFS).metadata()?.len());
        let manifest = Manifest { edition: Uuid::now_v7(), config, accounts, layers, size_bytes, recipe };
        fs::write(self.path().join(MANIFEST), serde_json::to_vec(&manifest)?).at("write in", self.path())?;
        self.sync()?;
        manifest.layers.iter().for_each(|layer| self.share(&layer.digest));
        let root = self.image_store.root(digest);
        for _ in 0..TRIES {
            if let Some(image) = self.image_store.get(digest)? {
                return Ok(image);
            }
            match fs::rename(self.path(), &root) {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                renamed => renamed.at("make", &root)?,
            }
            File::open(self.image_store.folder.join(ROOTS))?.sync_all().at("sync", &root)?;
        }
        Err(io::ErrorKind::ResourceBusy).at("make", &root)
    }

    /// For once it holds a copy of the [`super::PORTABLE`] part of the image with `digest`. The caller vouches for it.
    pub fn complete(self, digest: &Digest) -> io::Result<Image> {
        let path = self.path().join(MANIFEST);
        let Manifest { config, layers, recipe, .. } =
            serde_json::from_slice(&fs::read(&path).at("read", &path)?).at("understand", &path)?;
        let disk = self.path().join(EROFS);
        erofs::pack(&self.tree(), &disk, &ImportProgress::new(Limits::NONE, Default::default()))?;
        self.publish(digest, config, layers, recipe)
    }

    /// Offers the layer to other images, or swaps it for theirs. A failure costs only disk space.
    fn share(&self, digest: &Digest) {
        let (own, shared) = (self.layer(digest), self.image_store.shared_layer(digest));
        let spare = own.with_extension("shared");
        if fs::hard_link(&own, &shared).is_err() && fs::hard_link(&shared, &spare).is_ok() {
            // Between two links to one file, a rename leaves both.
            let _ = (fs::rename(&spare, &own), fs::remove_file(&spare));
        }
    }
}
