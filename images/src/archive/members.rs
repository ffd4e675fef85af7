//! Extracts the files of an image archive and stores each under its digest. No file name from the archive is
//! used on disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;

use embercell_types::digest::{Digest, Hasher};
use embercell_types::oci::Blob;

use super::format::{DOCKER_MANIFEST, DockerEntry, INDEX};
use crate::image_store::{ImageStore, Staging};
use crate::oci::MAX_DOCUMENT_BYTES;
use crate::progress::ImportProgress;
use crate::rejection::Cause;
use crate::unpack::{Decompressor, Entries, Kind, parts};

const MAX_MEMBERS: usize = 10_000;
const MAX_PATH_BYTES: usize = 256;
const LAYOUT_FILE: &str = "oci-layout";
/// How many unfamiliar file names may come before the `oci-layout` file. Tools name an image's config and
/// layers as they like, and a layout may have other files too, but a tar with more is not an image archive.
const MAX_UNKNOWN_NAMES: usize = 100;
const LISTS: [&str; 2] = [INDEX, DOCKER_MANIFEST];

pub struct Members {
    staging: Staging,
    files: BTreeMap<String, Blob>,
    /// Each link's target, by the link's path. `docker save` writes a repeated layer once, and links to it.
    links: BTreeMap<String, String>,
}

fn plain(path: &[u8]) -> Option<String> {
    String::from_utf8(parts(path).ok()?.join(&b'/')).ok().filter(|path| path.len() <= MAX_PATH_BYTES)
}

/// An image archive needs no file in these folders, while a root file system has little outside them.
fn is_in_system_folder(path: &str) -> bool {
    ["bin", "dev", "etc", "lib", "lib64", "sbin", "usr", "var"]
        .contains(&path.split('/').next().unwrap_or_default())
}

fn has_usual_name(path: &str) -> bool {
    let top = path.split('/').next().unwrap_or_default();
    let stem = top.trim_start_matches("sha256:").split('.').next().unwrap_or_default();
    LISTS.contains(&top)
        || ["", "blobs", LAYOUT_FILE, "repositories"].contains(&top)
        || Digest::from_hex(stem).is_some()
}

impl Members {
    /// Returns `None` if the tar is not an image archive.
    pub fn extract(
        mut file: &File,
        image_store: &ImageStore,
        progress: &ImportProgress,
    ) -> io::Result<Option<Self>> {
        let size = file.metadata()?.len();
        progress.begin_unpacking(size, size)?;
        file.rewind()?;
        let mut entries = Entries::new(Decompressor::open(file.try_clone()?, progress)?);
        let mut members =
            Self { staging: image_store.stage()?, files: BTreeMap::new(), links: BTreeMap::new() };
        let mut unknown_names = 0;
        while let Some(entry) = entries.next()? {
            let path = plain(&entry.path);
            if !path.as_deref().is_some_and(has_usual_name) {
                unknown_names += 1;
                if unknown_names > MAX_UNKNOWN_NAMES && !members.files.contains_key(LAYOUT_FILE) {
                    return Ok(None);
                }
            }
            let is_kept = |path: &String| {
                has_usual_name(path) || (unknown_names <= MAX_UNKNOWN_NAMES && !is_in_system_folder(path))
            };
            let Some(path) = path.filter(is_kept) else { continue };
            if members.files.len() + members.links.len() == MAX_MEMBERS {
                return Err(Cause::TooLarge.because(format_args!("it has more than {MAX_MEMBERS} files")));
            }
            let target = match entry.kind {
                Kind::File => {
                    progress.note_file(entry.size, members.staging.path())?;
                    let digest = members.store(&mut entries, progress)?;
                    members.files.insert(path, Blob { digest, size: entry.size });
                    continue;
                }
                Kind::Symlink => plain(&[path.as_bytes(), b"/../", &entry.target].concat()),
                Kind::HardLink => plain(&entry.target),
                _ => None,
            };
            members.links.extend(target.map(|target| (path, target)));
        }
        let has = |name: &str| members.files.contains_key(name);
        let is_archive = LISTS.into_iter().any(has)
            && (unknown_names == 0 || has(LAYOUT_FILE) || members.lists_docker_images()?);
        Ok(is_archive.then_some(members))
    }

    /// Whether `manifest.json` is Docker's list of images. A root file system may have an unrelated file of
    /// that name.
    fn lists_docker_images(&self) -> io::Result<bool> {
        let Some(blob) = self.get(DOCKER_MANIFEST) else { return Ok(false) };
        let text = io::BufReader::new(File::open(self.file(blob))?.take(MAX_DOCUMENT_BYTES));
        Ok(serde_json::from_reader::<_, Vec<DockerEntry>>(text).is_ok_and(|entries| !entries.is_empty()))
    }

    fn store(&self, content: &mut impl Read, progress: &ImportProgress) -> io::Result<Digest> {
        let path = self.staging.path().join("member");
        let mut file = File::create(&path)?;
        let mut hasher = Hasher::default();
        let mut buffer = vec![0; 256 << 10];
        loop {
            let length = content.read(&mut buffer)?;
            if length == 0 {
                let digest = hasher.into_digest();
                return fs::rename(path, self.staging.layer(&digest)).map(|()| digest);
            }
            progress.note_written(length as u64, self.staging.path())?;
            hasher.update(&buffer[..length]);
            file.write_all(&buffer[..length])?;
        }
    }

    pub fn get(&self, path: &str) -> Option<&Blob> {
        let path = plain(path.as_bytes())?;
        self.files.get(self.links.get(&path).unwrap_or(&path))
    }

    pub fn file(&self, blob: &Blob) -> PathBuf {
        self.staging.layer(&blob.digest)
    }
}
