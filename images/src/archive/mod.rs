//! Images that come as files: an OCI layout, as a folder or a tar; a `docker save` archive; a root tarball.

mod format;
mod members;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use embercell_sys::error::{IoContext, unless_missing};
use embercell_types::digest::Digest;
use embercell_types::oci::{Blob, Pinned};

use self::format::{DOCKER_MANIFEST, DockerEntry, INDEX};
use self::members::Members;
use crate::image_store::ImageStore;
use crate::oci::{self, Descriptor, Document, MAX_DOCUMENT_BYTES};
use crate::progress::ImportProgress;
use crate::rejection::{Cause, concerning};
use crate::source::{self, Kind, Source};

/// The annotations that name an image. The first holds a full reference, and the second either that or only a
/// tag.
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub const NO_LAYOUT: &str = "the folder is no OCI layout: it has no index.json that lists an image. If it has a \
    Dockerfile, build that and import what `docker save` gives. If it is a root file system, import a tar of it";

pub struct Archive(Location);

enum Location {
    Folder(PathBuf),
    Tar(Members),
}

/// An image, and the name that its archive has for it.
pub struct Found {
    pub image: Pinned,
    pub name: Option<String>,
}

fn blob_path(digest: &Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}

fn lacks(path: &str) -> io::Error {
    Cause::Malformed.because(format_args!("the archive lacks {path:?}"))
}

/// Returns the entries that have the name or tag `wanted`. If that is `None`, the archive must have only one
/// image.
fn select<T>(
    entries: Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<&str>,
    id: impl Fn(&T) -> String,
) -> io::Result<Vec<T>> {
    let known: BTreeSet<_> = entries.iter().flat_map(&names).take(20).map(String::from).collect();
    let matches = |name: &&str| {
        wanted.is_none_or(|wanted| {
            *name == wanted || name.ends_with(&format!(":{wanted}")) || name.ends_with(&format!("/{wanted}"))
        })
    };
    let named: BTreeSet<_> =
        entries.iter().filter(|entry| names(entry).iter().any(matches)).map(&id).collect();
    let chosen: Vec<_> = entries
        .into_iter()
        .filter(|entry| named.contains(&id(entry)) || (wanted.is_none() && named.is_empty()))
        .collect();
    if chosen.is_empty() || named.len() > 1 {
        let known = Vec::from_iter(known).join(", ");
        return Err(
            Cause::NotFound.because(format_args!("select one of the archive's images by its tag: [{known}]"))
        );
    }
    Ok(chosen)
}

/// Returns the first of `names` that is a reference and not just a tag.
fn whole_name(names: Vec<&str>) -> Option<String> {
    names.into_iter().find(|name| name.contains([':', '/'])).map(String::from)
}

impl Archive {
    pub fn in_folder(path: &Path) -> Self {
        Self(Location::Folder(path.to_owned()))
    }

    pub fn may_be_in(folder: &Path) -> bool {
        [INDEX, DOCKER_MANIFEST].iter().any(|list| folder.join(list).exists())
    }

    /// Returns `None` if the tar is not an image archive.
    pub fn in_file(
        file: &File,
        image_store: &ImageStore,
        progress: &ImportProgress,
    ) -> io::Result<Option<Self>> {
        Ok(Members::extract(file, image_store, progress)
            .map_err(concerning("the archive"))?
            .map(Location::Tar)
            .map(Self))
    }

    pub fn find(&self, tag: Option<&str>) -> io::Result<Found> {
        let index = self.read(INDEX)?.map(|index| oci::parse::<Document>(INDEX, &index)).transpose()?;
        // Docker 25.0 lists an untagged image only in `manifest.json`, the older format.
        match (index.and_then(|index| index.manifests).filter(|entries| !entries.is_empty()), &self.0) {
            (Some(entries), _) => self.find_in_layout(entries, tag),
            (None, Location::Tar(members)) => self.find_as_docker_saved(members, tag),
            (None, Location::Folder(_)) => Err(Cause::Malformed.because(NO_LAYOUT)),
        }
    }

    fn find_in_layout(&self, entries: Vec<Descriptor>, tag: Option<&str>) -> io::Result<Found> {
        fn names(entry: &Descriptor) -> Vec<&str> {
            NAME_ANNOTATIONS.into_iter().filter_map(|name| entry.annotation(name)).collect()
        }

        let entries = select(entries, tag, names, |entry| entry.blob().digest.to_string())?;
        let entry = oci::choose(&entries)?;
        let manifest =
            source::document(self, Kind::Manifest, &entry.blob()).map_err(concerning("the manifest"))?;
        Ok(Found { image: source::pin(self, manifest, None)?, name: whole_name(names(entry)) })
    }

    /// The older `docker save` format has no manifest to take a digest of, so the digest covers the config
    /// and the layers. Whoever presents a digest gets the stored image, so it must prove that they have the
    /// layers too.
    fn find_as_docker_saved(&self, members: &Members, tag: Option<&str>) -> io::Result<Found> {
        fn names(entry: &DockerEntry) -> Vec<&str> {
            entry.repo_tags.iter().flatten().map(String::as_str).collect()
        }
        let entries = oci::parse(
            DOCKER_MANIFEST,
            &self
                .read(DOCKER_MANIFEST)?
                .ok_or_else(|| Cause::Malformed.because("the archive lists no image"))?,
        )?;
        let entry = select(entries, tag, names, |entry: &DockerEntry| entry.config.clone())?.swap_remove(0);
        let configuration = self.read(&entry.config)?.ok_or_else(|| lacks(&entry.config))?;
        let layers =
            entry.layers.iter().flatten().map(|path| members.get(path).cloned().ok_or_else(|| lacks(path)));
        let layers = layers.collect::<io::Result<Vec<_>>>()?;
        let parts = (Digest::of(&configuration), Vec::from_iter(layers.iter().map(|layer| &layer.digest)));
        let image = crate::oci::pin(Digest::of(serde_json::to_vec(&parts)?), &configuration, layers)?;
        Ok(Found { image, name: whole_name(names(&entry)) })
    }

    fn open(&self, path: &str) -> io::Result<Option<File>> {
        let path = match &self.0 {
            Location::Folder(folder) => Some(folder.join(path)),
            Location::Tar(members) => members.get(path).map(|blob| members.file(blob)),
        };
        path.map_or(Ok(None), |path| unless_missing(File::open(&path)).at("open", &path))
    }

    fn read(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.open(path)? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes).map(|_| Some(bytes))
    }
}

impl Source for Archive {
    fn fetch(&self, _: Kind, digest: &Digest, sink: &mut dyn Write) -> io::Result<()> {
        let path = blob_path(digest);
        let file = self.open(&path)?.ok_or_else(|| lacks(&path))?;
        io::copy(&mut io::BufReader::with_capacity(256 << 10, file), sink).map(drop)
    }

    fn checked_file(&self, blob: &Blob) -> Option<PathBuf> {
        let Location::Tar(members) = &self.0 else { return None };
        Some(members.file(blob)).filter(|file| file.metadata().is_ok_and(|found| found.len() == blob.size))
    }
}
