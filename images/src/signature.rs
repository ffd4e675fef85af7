//! Checks that cosign signed an image with a given key. It asks no transparency log.
//!
//! cosign 2 stores a signed claim under the tag `sha256-HEX.sig`. cosign 3 stores a Sigstore bundle as a
//! referrer of the image.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use embercell_types::digest::Digest;
use embercell_types::oci::Pinned;
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use serde_json::Value;

use crate::oci::{self, Descriptor, Document};
use crate::rejection::{Cause, Rejection};
use crate::source::{self, Kind, Source};

/// How a P-256 key's SubjectPublicKeyInfo begins. The point follows.
const P256_PREFIX: &str = "3059301306072a8648ce3d020106082a8648ce3d030107034200";
const SIGNATURE_ANNOTATION: &str = "dev.cosignproject.cosign/signature";
const CLAIM_TYPE: &str = "cosign container image signature";
const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle";
pub const STATEMENT_TYPE: &str = "application/vnd.in-toto+json";
/// The predicate type of a signature. An attestation has the same envelope, but does not count as a
/// signature.
const SIGNING_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";
const MAX_CANDIDATES: usize = 64;

/// Where signatures are kept.
pub trait Repository: Source {
    /// The manifest or index with this tag.
    fn tagged(&self, tag: &str) -> io::Result<Option<Vec<u8>>>;

    /// Returns the index of the manifests that refer to `digest`, or `None` if the registry has no referrers
    /// API.
    fn referrers(&self, digest: &Digest) -> io::Result<Option<Vec<u8>>>;
}

#[derive(Debug, Clone)]
pub struct PublicKey {
    point: Vec<u8>,
    /// The digest of the key in DER form.
    pub fingerprint: Digest,
}

pub fn der_of_public_key(pem: &str) -> Option<Vec<u8>> {
    let (_, rest) = pem.split_once("-----BEGIN PUBLIC KEY-----")?;
    let (body, _) = rest.split_once("-----END PUBLIC KEY-----")?;
    STANDARD.decode(body.split_whitespace().collect::<String>()).ok()
}

/// What DSSE signs for an in-toto statement.
pub fn signed_form(statement: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {STATEMENT_TYPE} {} ", STATEMENT_TYPE.len(), statement.len()).as_bytes(), statement]
        .concat()
}

impl PublicKey {
    pub fn from_pem(text: &str) -> Result<Self, &'static str> {
        let decode = || {
            let der = der_of_public_key(text)?;
            let point = der.strip_prefix(hex::decode(P256_PREFIX).ok()?.as_slice())?.to_vec();
            Some(Self { point, fingerprint: Digest::of(der) })
        };
        decode().ok_or("it is not an ECDSA P-256 public key in PEM form, as cosign.pub is")
    }

    fn has_signed(&self, Signed { message, signature }: &Signed) -> bool {
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &self.point).verify(message, signature).is_ok()
    }
}

/// A message that names the image, and what is said to be its signature.
struct Signed {
    message: Vec<u8>,
    signature: Vec<u8>,
}

/// Returns the fingerprint of the key that signed the image or its index.
pub fn verify(repository: &dyn Repository, image: &Pinned, keys: &[PublicKey]) -> io::Result<Digest> {
    let mut found_any = false;
    for digest in image.index_digest.iter().chain([&image.digest]) {
        let claims = layers(repository.tagged(&format!("sha256-{}.sig", digest.hex()))?);
        // Bundles are fetched only if no claim is valid, because some registries fail that request.
        let bundles = std::iter::once_with(|| bundles(repository, digest)).flat_map(|found| match found {
            Ok(bundles) => Vec::from_iter(bundles),
            Err(error) => vec![Err(error)],
        });
        for layer in claims.into_iter().map(Ok).chain(bundles) {
            let layer = layer?;
            let Some(content) = readable(source::document(repository, Kind::Blob, &layer.blob()))? else {
                continue;
            };
            found_any = true;
            let signed = match layer.annotation(SIGNATURE_ANNOTATION) {
                Some(signature) => claim(content, signature, digest),
                None => statement(&content, digest),
            };
            if let Some(key) = signed.and_then(|signed| keys.iter().find(|key| key.has_signed(&signed))) {
                return Ok(key.fingerprint.clone());
            }
        }
    }
    Err(Cause::SignatureInvalid.because(format_args!(
        "{} {} (registries.signature_key_files)",
        image.index_digest.as_ref().unwrap_or(&image.digest),
        if found_any { "has no signature by a trusted key" } else { "has no cosign signature" },
    )))
}

/// Turns a missing or damaged document into `None`. Anyone who can push can add a broken signature, and that
/// must not hide a good one.
fn readable(document: io::Result<Vec<u8>>) -> io::Result<Option<Vec<u8>>> {
    use Cause::{DigestMismatch, NotFound, TooLarge, Truncated};
    match document.as_ref().map_err(Rejection::cause_of) {
        Err(Some(NotFound | DigestMismatch | Truncated | TooLarge)) => Ok(None),
        _ => document.map(Some),
    }
}

fn parsed(bytes: Option<Vec<u8>>) -> Option<Document> {
    oci::parse("", &bytes?).ok()
}

fn layers(manifest: Option<Vec<u8>>) -> Vec<Descriptor> {
    parsed(manifest).and_then(|manifest| manifest.layers).into_iter().flatten().take(MAX_CANDIDATES).collect()
}

fn bundles(
    repository: &dyn Repository,
    digest: &Digest,
) -> io::Result<impl Iterator<Item = io::Result<Descriptor>>> {
    let index = match repository.referrers(digest)? {
        None => repository.tagged(&format!("sha256-{}", digest.hex()))?,
        index => index,
    };
    let referrers =
        parsed(index).and_then(|index| index.manifests).into_iter().flatten().take(MAX_CANDIDATES);
    Ok(referrers.filter_map(move |referrer| {
        let is_bundle =
            |layer: &Descriptor| layer.media_type.as_ref().is_some_and(|kind| kind.starts_with(BUNDLE_TYPE));
        let manifest = readable(source::document(repository, Kind::Manifest, &referrer.blob()));
        manifest.map(|manifest| layers(manifest).into_iter().find(is_bundle)).transpose()
    }))
}

fn claim(message: Vec<u8>, signature: &str, digest: &Digest) -> Option<Signed> {
    let critical = &serde_json::from_slice::<Value>(&message).ok()?["critical"];
    let is_about_it =
        critical["type"] == CLAIM_TYPE && critical["image"]["docker-manifest-digest"] == digest.to_string();
    is_about_it.then_some(Signed { message, signature: STANDARD.decode(signature).ok()? })
}

/// DSSE allows both of base64's alphabets.
pub fn decode_envelope_field(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).or_else(|_| URL_SAFE_NO_PAD.decode(text.trim_end_matches('='))).ok()
}

fn statement(bundle: &[u8], digest: &Digest) -> Option<Signed> {
    let envelope = &serde_json::from_slice::<Value>(bundle).ok()?["dsseEnvelope"];
    let decoded = |value: &Value| decode_envelope_field(value.as_str()?);
    let payload = decoded(&envelope["payload"])?;
    let statement: Value = serde_json::from_slice(&payload).ok()?;
    let is_about_it = statement["predicateType"] == SIGNING_PREDICATE
        && statement["subject"].as_array()?.iter().any(|subject| subject["digest"]["sha256"] == digest.hex());

    let signature = decoded(&envelope["signatures"][0]["sig"])?;
    is_about_it.then(|| Signed { message: signed_form(&payload), signature })
}
