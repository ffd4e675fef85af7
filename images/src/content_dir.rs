//! A folder of immutable entries with movable names. Kernels, runtimes and snapshots each have one.
//!
//! ```text
//! DIR/ENTRY/manifest.json    and the entry's files
//! DIR/names/NAME             a link to an entry
//! ```
//!
//! An entry appears whole or not at all, and a reader needs no lock.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::names_in;
use embercell_types::digest;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

const MANIFEST: &str = "manifest.json";
const STAGING_PREFIX: &str = "staging-";

#[derive(Debug, Clone)]
pub struct ContentDir(PathBuf);

#[derive(Debug, Clone)]
pub struct Entry<M> {
    pub folder: PathBuf,
    /// The SHA-256 of the manifest.
    pub id: String,
    pub manifest: M,
}

impl ContentDir {
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn get<M: DeserializeOwned>(&self, name: &str) -> io::Result<Option<Entry<M>>> {
        unless_missing(child(&self.0.join("names"), name).and_then(|link| read_entry(&link)))
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        names_in(&self.0.join("names"))
    }

    /// Returns the folder of every entry, including unnamed and unreadable ones.
    pub fn folders(&self) -> io::Result<Vec<PathBuf>> {
        let is_id = |name: &String| name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        Ok(names_in(&self.0)?.into_iter().filter(is_id).map(|id| self.0.join(id)).collect())
    }

    /// Returns every readable entry, including unnamed ones.
    pub fn entries<M: DeserializeOwned>(&self) -> io::Result<Vec<Entry<M>>> {
        Ok(self.folders()?.iter().filter_map(|folder| read_entry(folder).ok()).collect())
    }

    /// Begins a new entry. Waits for any other writer, in any process, and removes what an interrupted writer
    /// left.
    pub fn stage(&self) -> io::Result<Staging> {
        let lock = self.open()?;
        lock.lock().at("lock", &self.0)?;
        self.stage_under(lock)
    }

    /// Like [`Self::stage`], but returns `None` if there is another writer.
    pub fn try_stage(&self) -> io::Result<Option<Staging>> {
        let lock = self.open()?;
        match lock.try_lock() {
            Ok(()) => self.stage_under(lock).map(Some),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).at("lock", &self.0),
        }
    }

    fn open(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.0.join("names")).at("make", &self.0)?;
        File::open(&self.0).at("open", &self.0)
    }

    fn stage_under(&self, lock: File) -> io::Result<Staging> {
        for entry in fs::read_dir(&self.0).at("list", &self.0)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX) {
                fs::remove_dir_all(entry.path()).at("remove", &entry.path())?;
            }
        }
        let folder = TempDir::with_prefix_in(STAGING_PREFIX, &self.0).at("write in", &self.0)?;
        Ok(Staging { content_dir: self.clone(), folder, _lock: lock })
    }
}

/// Joins `name` to `folder`. Names come from callers, so anything that could act as a path is rejected.
fn child(folder: &Path, name: &str) -> io::Result<PathBuf> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !starts_well || name.len() > 128 || !name.bytes().all(is_plain) {
        return Err(io::Error::new(io::ErrorKind::NotFound, format!("{name:?} is not a valid name")));
    }
    Ok(folder.join(name))
}

fn read_entry<M: DeserializeOwned>(path: &Path) -> io::Result<Entry<M>> {
    let folder = path.canonicalize().at("follow", path)?;
    let path = folder.join(MANIFEST);
    let bytes = fs::read(&path).at("read", &path)?;
    let manifest = serde_json::from_slice(&bytes).at("understand", &path)?;
    Ok(Entry { folder, id: digest::of_bytes(bytes), manifest })
}

/// An entry that is being written. Dropping it removes the unfinished entry.
pub struct Staging {
    content_dir: ContentDir,
    folder: TempDir,
    _lock: File,
}

impl Staging {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Removes the entries in `folders`, each atomically, and then the names that pointed to them.
    pub fn discard<'a>(self, folders: impl IntoIterator<Item = &'a Path>) -> io::Result<()> {
        for (number, folder) in folders.into_iter().enumerate() {
            fs::rename(folder, self.path().join(number.to_string())).at("remove", folder)?;
        }
        let links =
            self.content_dir.names()?.into_iter().map(|name| self.content_dir.0.join("names").join(name));
        links.filter(|link| !link.exists()).try_for_each(|link| fs::remove_file(&link).at("remove", &link))
    }

    /// Adds the entry and points `name` at it. The manifest must identify the content, because its hash is
    /// the entry's id.
    pub fn publish<M: Serialize>(self, name: &str, manifest: M) -> io::Result<Entry<M>> {
        let bytes = serde_json::to_vec_pretty(&manifest)?;
        let id = digest::of_bytes(&bytes);
        fs::write(self.path().join(MANIFEST), bytes).at("write in", self.path())?;
        // The content must be on disk before a name leads to it.
        for file in fs::read_dir(self.path())? {
            File::open(file?.path())?.sync_all().at("sync", self.path())?;
        }
        let folder = self.content_dir.0.join(&id);
        if !folder.exists() {
            fs::rename(self.path(), &folder).at("make", &folder)?;
        }
        let link = child(&self.content_dir.0.join("names"), name)?;
        let fresh_link = self.content_dir.0.join("link");
        unless_missing(fs::remove_file(&fresh_link))?;
        symlink(Path::new("..").join(&id), &fresh_link)?;
        fs::rename(&fresh_link, &link).at("make", &link)?;
        Ok(Entry { folder, id, manifest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_moves_and_the_old_entry_stays() {
        let folder = TempDir::new().unwrap();
        let content_dir = ContentDir::new(folder.path().join("content"));
        assert!(content_dir.get::<u32>("a").unwrap().is_none());
        let old = content_dir.stage().unwrap().publish("a", 1).unwrap();
        let new = content_dir.stage().unwrap().publish("a", 2).unwrap();
        let found = content_dir.get::<u32>("a").unwrap().unwrap();
        assert_eq!((found.manifest, found.id), (2, new.id));
        assert!(old.folder.exists());
        assert_eq!(content_dir.names().unwrap(), ["a"]);
    }

    #[test]
    fn a_discarded_entry_takes_its_name_with_it_and_no_other() {
        let folder = TempDir::new().unwrap();
        let content_dir = ContentDir::new(folder.path().to_owned());
        let [gone, kept] = ["a", "b"].map(|name| content_dir.stage().unwrap().publish(name, name).unwrap());
        let staging = content_dir.try_stage().unwrap().unwrap();
        assert!(content_dir.try_stage().unwrap().is_none());
        staging.discard([gone.folder.as_path()]).unwrap();
        assert_eq!(
            (content_dir.names().unwrap(), content_dir.folders().unwrap()),
            (vec!["b".into()], vec![kept.folder])
        );
    }

    #[test]
    fn a_name_cannot_be_a_path() {
        let folder = TempDir::new().unwrap();
        let content_dir = ContentDir::new(folder.path().to_owned());
        let entry = content_dir.stage().unwrap().publish("a", 1).unwrap();
        for name in [format!("../{}", entry.id), entry.folder.display().to_string(), String::new()] {
            assert!(content_dir.get::<u32>(&name).unwrap().is_none(), "{name}");
        }
    }

    #[test]
    fn what_an_interrupted_writer_left_is_cleared() {
        let folder = TempDir::new().unwrap();
        let stale = folder.path().join("staging-old");
        fs::create_dir(&stale).unwrap();
        drop(ContentDir::new(folder.path().to_owned()).stage().unwrap());
        assert!(!stale.exists());
    }
}
