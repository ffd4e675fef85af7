//! Where an image's parts come from. Nothing that a source hands over is used before its digest is checked.

use std::io::{self, Write};
use std::path::PathBuf;

use embercell_types::digest::{Digest, Hasher};
use embercell_types::oci::{Blob, Pinned};

use crate::oci::{self, Document, MAX_DOCUMENT_BYTES};
use crate::rejection::{Cause, concerning};

const MAX_NESTED_INDEXES: usize = 4;

/// A registry serves manifests and blobs from different endpoints.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Manifest,
    Blob,
}

pub trait Source: Sync {
    /// Writes the content stored under `digest` to `sink`, unverified. No byte may be written twice.
    fn fetch(&self, kind: Kind, digest: &Digest, sink: &mut dyn Write) -> io::Result<()>;

    /// Returns a file on the image store's file system that is already verified to be this blob, if there is
    /// one.
    fn checked_file(&self, _: &Blob) -> Option<PathBuf> {
        None
    }
}

struct VerifyingWriter<'a, W> {
    sink: W,
    blob: &'a Blob,
    hasher: Hasher,
    size: u64,
}

impl<W: Write> Write for VerifyingWriter<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.size += bytes.len() as u64;
        if self.size > self.blob.size {
            let Blob { digest, size } = self.blob;
            let why = format!("it does not match its digest {digest}: it is longer than its {size} bytes");
            return Err(Cause::DigestMismatch.because(why));
        }
        self.hasher.update(bytes);
        self.sink.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

pub(crate) fn check_digest(expected: &Digest, found: &Digest) -> io::Result<()> {
    if expected != found {
        let why = format!("it does not match its digest: expected {expected}, found {found}");
        return Err(Cause::DigestMismatch.because(why));
    }
    Ok(())
}

/// Copies `blob` to `sink`, checking its size and digest. On failure, the caller must discard what was
/// written.
pub(crate) fn copy(source: &dyn Source, kind: Kind, blob: &Blob, sink: impl Write) -> io::Result<()> {
    let mut writer = VerifyingWriter { sink, blob, hasher: Hasher::default(), size: 0 };
    source.fetch(kind, &blob.digest, &mut writer)?;
    writer.flush()?;
    if writer.size < blob.size {
        let why = format!("it is truncated: {} of its {} bytes arrived", writer.size, blob.size);
        return Err(Cause::Truncated.because(why));
    }
    check_digest(&blob.digest, &writer.hasher.into_digest())
}

pub(crate) fn document(source: &dyn Source, kind: Kind, blob: &Blob) -> io::Result<Vec<u8>> {
    if blob.size > MAX_DOCUMENT_BYTES {
        return Err(Cause::TooLarge.because("it is larger than 4 MiB"));
    }
    let mut bytes = Vec::new();
    copy(source, kind, blob, &mut bytes).map(|()| bytes)
}

/// Resolves an index or a manifest to the image for this host. `expected` is the digest that `bytes` was
/// requested by, if any.
pub fn pin(source: &dyn Source, mut bytes: Vec<u8>, expected: Option<&Digest>) -> io::Result<Pinned> {
    let first = Digest::of(&bytes);
    check_digest(expected.unwrap_or(&first), &first).map_err(concerning("the manifest"))?;
    for depth in 0..MAX_NESTED_INDEXES {
        match oci::parse("the manifest", &bytes)? {
            Document { manifests: Some(manifests), config: None, layers: None } => {
                let chosen = oci::choose(&manifests)?.blob();
                bytes = document(source, Kind::Manifest, &chosen).map_err(concerning("the manifest"))?;
            }
            Document { manifests: None, config: Some(config), layers } => {
                let configuration =
                    document(source, Kind::Blob, &config.blob()).map_err(concerning("the image's config"))?;
                let blobs = layers.iter().flatten().map(oci::Descriptor::blob).collect();
                let pinned = crate::oci::pin(Digest::of(bytes), &configuration, blobs)?;
                return Ok(Pinned { index_digest: (depth > 0).then_some(first), ..pinned });
            }
            _ => break,
        }
    }
    Err(Cause::Malformed.because("the manifest is neither an OCI image's nor in Docker's schema 2"))
}
