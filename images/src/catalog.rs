//! The operator's images, which every tenant can run. They are files under `assets_dir`, with no database.
//!
//! `images/names/HEX` holds one name's record, where `HEX` is the SHA-256 of the name.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::{make_private_folder, names_in, sync};
use embercell_types::digest::{self, Digest};
use embercell_types::image::{BASE_NAME, Lookup, NamedImage, Origin};
use embercell_types::reference::Reference;
use embercell_types::request::Tier;
use tempfile::NamedTempFile;

use crate::base;
use crate::image_store::{Image, ImageStore};

#[derive(Debug, Clone)]
pub struct Catalog {
    pub image_store: ImageStore,
    names: PathBuf,
}

/// The state of the image called `base`.
pub enum Base {
    /// The image is missing, or was built from an earlier recipe.
    NeedsBuild,
    Current(Image),
    /// The operator imported the image, so Embercell does not rebuild it.
    Imported,
}

/// Opens an image from async code. Opening may wait for a garbage collection that needs this executor in
/// order to finish, so the wait goes through `block_in_place`.
pub fn image_in(image_store: &ImageStore, digest: &Digest) -> io::Result<Option<Image>> {
    match image_store.get_held(digest) {
        None => tokio::task::block_in_place(|| image_store.get(digest)),
        held => Ok(held),
    }
}

fn read(path: &Path) -> io::Result<Option<NamedImage>> {
    let bytes = unless_missing(fs::read(path)).at("read", path)?;
    bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose().at("understand", path)
}

impl Catalog {
    pub fn new(assets_dir: &Path) -> Self {
        let folder = assets_dir.join("images");
        Self { names: folder.join("names"), image_store: ImageStore::new(folder) }
    }

    fn file_of(&self, name: &str) -> PathBuf {
        self.names.join(digest::of_bytes(name))
    }

    /// If several names have the digest that is looked up, returns the one with the fewest rights.
    pub fn find(&self, lookup: &Lookup) -> io::Result<Option<NamedImage>> {
        match lookup {
            Lookup::Name(name) => read(&self.file_of(name)),
            Lookup::Digest(digest) => {
                let names = self.all()?.into_iter().filter(|named| named.digest == *digest);
                Ok(names.min_by_key(|named| (named.allow_root, named.tier_floor)))
            }
        }
    }

    /// Finds the catalog entry for a task's `image` field, which may be a name, a digest or `NAME@DIGEST`.
    pub fn resolve(&self, text: &str) -> io::Result<Option<NamedImage>> {
        let found = Lookup::parse(text).ok().map(|lookup| self.find(&lookup)).transpose()?.flatten();
        match (found, text.parse::<Reference>()) {
            (None, Ok(reference)) if reference.digest().is_some() => {
                Ok(self.all()?.into_iter().find(|named| named.is_pinned_by(&reference)))
            }
            (found, _) => Ok(found),
        }
    }

    pub fn open(&self, text: &str) -> io::Result<Option<(NamedImage, Image)>> {
        let Ok(lookup) = Lookup::parse(text) else { return Ok(None) };
        // Between the two steps, the name may move to another image and the old one be garbage-collected.
        for _ in 0..2 {
            let Some(named) = self.find(&lookup)? else { break };
            if let Some(image) = image_in(&self.image_store, &named.digest)? {
                return Ok(Some((named, image)));
            }
        }
        Ok(None)
    }

    /// Returns every entry, sorted by name.
    pub fn all(&self) -> io::Result<Vec<NamedImage>> {
        let files = names_in(&self.names)?.into_iter().filter(|file| Digest::from_hex(file).is_some());
        let mut all = files
            .filter_map(|file| read(&self.names.join(file)).transpose())
            .collect::<io::Result<Vec<_>>>()?;
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// The caller must keep the [`Image`] open during the call, so that it is not garbage-collected.
    pub fn put(&self, named: &NamedImage) -> io::Result<()> {
        make_private_folder(&self.names)?;
        let mut file = NamedTempFile::new_in(&self.names).at("write in", &self.names)?;
        file.write_all(&serde_json::to_vec_pretty(named)?).at("write in", &self.names)?;
        file.as_file().sync_all().at("sync", &self.names)?;
        file.persist(self.file_of(&named.name)).at("write in", &self.names)?;
        sync(&self.names)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        unless_missing(fs::remove_file(self.file_of(name))).at("write in", &self.names)?;
        sync(&self.names)
    }

    pub fn base(&self) -> io::Result<Base> {
        Ok(match self.open(BASE_NAME)? {
            Some((named, _)) if named.provenance.origin != Origin::Setup => Base::Imported,
            Some((_, image)) if base::is_current(&image) => Base::Current(image),
            _ => Base::NeedsBuild,
        })
    }

    /// Points the name `base` at `image`.
    pub fn put_base(&self, image: &Image) -> io::Result<()> {
        let named = image.named(BASE_NAME.into(), Origin::Setup.into());
        self.put(&NamedImage { tier_floor: Tier::Trusted, ..named })
    }
}
