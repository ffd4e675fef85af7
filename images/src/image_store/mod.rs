//! A content-addressed store of images. It knows no names, and any number of processes can share it.
//!
//! ```text
//! roots/HEX/root/          the tree, for gVisor
//!           root.erofs     the same, for Firecracker
//!           layers/HEX     a hard link to each layer, as it arrived
//!           manifest.json
//! layers/HEX               one more link, by which images find the layers that they share
//! staging/ANY/             an import under way, or an image being removed
//! ```
//!
//! Whoever uses a folder in `roots` or `staging` locks it, and garbage collection removes no locked folder.

mod collection;
mod image;
mod staging;

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use embercell_sys::error::Doing;
use embercell_types::digest::Digest;

pub use self::collection::{Freed, RemovalCandidates};
pub use self::image::Image;
pub use self::staging::Staging;

const ROOTS: &str = "roots";
const LAYERS: &str = "layers";
const STAGING: &str = "staging";
const TREE: &str = "root";
const EROFS: &str = "root.erofs";
const MANIFEST: &str = "manifest.json";

/// The entries of an image's folder from which another store can rebuild the rest.
pub const PORTABLE: [&str; 2] = [MANIFEST, TREE];

#[derive(Debug, Clone)]
pub struct ImageStore {
    folder: PathBuf,
    /// The images that this process has open, so that all tasks of an image share one descriptor and one
    /// manifest.
    open: Arc<Mutex<BTreeMap<Digest, Weak<image::OpenImage>>>>,
}

impl ImageStore {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, open: Arc::default() }
    }

    /// Returns the image only if this process already has it open. Never waits.
    pub fn get_held(&self, digest: &Digest) -> Option<Image> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner).get(digest)?.upgrade().map(Image)
    }

    /// Opens the image. Blocks while a garbage collection has it locked.
    pub fn get(&self, digest: &Digest) -> io::Result<Option<Image>> {
        if let Some(image) = self.get_held(digest) {
            return Ok(Some(image));
        }
        let Some(image) = Image::open(self.root(digest), digest)? else { return Ok(None) };
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|_, held| held.strong_count() > 0);
        open.insert(digest.clone(), Arc::downgrade(&image.0));
        Ok(Some(image))
    }

    fn root(&self, digest: &Digest) -> PathBuf {
        self.folder.join(ROOTS).join(digest.hex())
    }

    fn shared_layer(&self, digest: &Digest) -> PathBuf {
        self.folder.join(LAYERS).join(digest.hex())
    }

    /// Only root may enter these folders, because an image's tree holds setuid programs.
    fn make_folders(&self) -> io::Result<()> {
        let make =
            |path: PathBuf| DirBuilder::new().recursive(true).mode(0o700).create(&path).at("make", &path);
        [ROOTS, LAYERS, STAGING].into_iter().try_for_each(|name| make(self.folder.join(name)))
    }
}
