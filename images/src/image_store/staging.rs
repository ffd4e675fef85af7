//! An image that is being assembled. It appears in the store whole or not at all.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use embercell_sys::error::IoContext;
use embercell_types::digest::Digest;
use embercell_types::image_config::ImageConfig;
use embercell_types::oci::{Blob, Stage};
use tempfile::TempDir;
use uuid::Uuid;

use super::image::{self, EROFS, Image, MANIFEST, Manifest, TREE};
use super::store::{ImageStore, LAYERS, ROOTS, STAGING};
use crate::erofs;
use crate::progress::{self, ImportProgress, Limits};

/// The most tries of a step that can lose a race with a garbage collection.
const TRIES: usize = 10;

/// The folder of an unfinished image. Dropping this removes the folder.
pub struct Staging {
    image_store: ImageStore,
    folder: TempDir,
    _lock: File,
}

impl ImageStore {
    /// Creates a staging folder, after removing any that a killed process left.
    pub fn stage(&self) -> io::Result<Staging> {
        self.make_folders()?;
        self.clear_staging()?;
        let parent = self.folder.join(STAGING);
        for _ in 0..TRIES {
            let private = Permissions::from_mode(0o700);
            let folder = tempfile::Builder::new().prefix("").permissions(private).tempdir_in(&parent);
            let folder = folder.at("write in", &parent)?;
            if let Some(lock) = image::lock_folder_shared(folder.path())? {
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

    /// Hard-links a layer that the store already has into this image. Returns false if the store lacks it.
    pub(crate) fn link_stored_layer(&self, blob: &Blob) -> bool {
        let shared = self.image_store.shared_layer(&blob.digest);
        shared.metadata().is_ok_and(|found| found.len() == blob.size)
            && fs::hard_link(shared, self.layer(&blob.digest)).is_ok()
    }

    /// Makes the disk from the tree, and returns its path.
    pub(crate) fn pack(&self, progress: &ImportProgress) -> io::Result<PathBuf> {
        progress.enter(Stage::Packing);
        progress::check_free_space(progress.stored_bytes(), self.path())?;
        std::thread::scope(|scope| {
            // Flushing the tree in parallel leaves less to do for the sync in `publish`.
            let _ = std::thread::Builder::new().spawn_scoped(scope, || self.sync());
            let disk = self.path().join(EROFS);
            erofs::pack(&self.tree(), &disk, progress).map(|()| disk)
        })
    }

    fn sync(&self) -> io::Result<()> {
        rustix::fs::syncfs(File::open(self.path())?).at("sync", self.path())
    }

    /// Moves the image into the store, after [`Self::pack`]. If the store has gained an image with `digest`
    /// in the meantime, that image is kept and returned.
    pub(crate) fn publish(
        self,
        digest: &Digest,
        config: ImageConfig,
        layers: Vec<Blob>,
        recipe: Option<String>,
    ) -> io::Result<Image> {
        let accounts = crate::accounts::read(&self.tree())?;
        let size_bytes = self.path().join(EROFS).metadata()?.len();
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

    /// Packs and publishes an image whose [`super::PORTABLE`] entries have been copied into this folder. The
    /// content is not checked against `digest`, so the caller must trust its source.
    pub fn complete(self, digest: &Digest) -> io::Result<Image> {
        let Manifest { config, layers, recipe, .. } = Manifest::read(self.path())?;
        let disk = self.path().join(EROFS);
        erofs::pack(&self.tree(), &disk, &ImportProgress::new(Limits::NONE, Default::default()))?;
        self.publish(digest, config, layers, recipe)
    }

    /// Links the layer into the shared folder, or replaces it with a link to the copy that is already there.
    /// A failure costs only disk space.
    fn share(&self, digest: &Digest) {
        let own = self.layer(digest);
        let shared = self.image_store.shared_layer(digest);
        let spare = own.with_extension("shared");
        if fs::hard_link(&own, &shared).is_err() && fs::hard_link(&shared, &spare).is_ok() {
            // If both names are links to the same file, `rename` does nothing and leaves `spare` behind.
            let _ = fs::rename(&spare, &own);
            let _ = fs::remove_file(&spare);
        }
    }
}
