//! The DSSE envelope around a statement, and the Ed25519 keys that sign and check it.

use std::io;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_images::signature::{STATEMENT_TYPE, decode_envelope_field, der_of_public_key, signed_form};
use embercell_sys::key_file;
use embercell_types::digest;
use embercell_types::receipt::{Envelope, Signature};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use super::Statement;

/// How an Ed25519 key's SubjectPublicKeyInfo begins. The key follows.
const DER_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("it has no valid signature by the key {0}")]
    Signature(String),
    #[error("what it signs is no receipt that this release knows")]
    Foreign,
}

#[derive(Debug, Clone)]
pub struct PublicKey(Vec<u8>);

impl PublicKey {
    pub fn from_pem(text: &str) -> Result<Self, &'static str> {
        let key = der_of_public_key(text).and_then(|der| Some(der.strip_prefix(DER_PREFIX)?.to_vec()));
        key.map(Self).ok_or("it is not an Ed25519 public key in PEM form")
    }

    /// A fleet has one for each node.
    pub fn all_from_pem(text: &str) -> Result<Vec<Self>, &'static str> {
        let starts = Vec::from_iter(text.match_indices("-----BEGIN PUBLIC KEY-----").map(|(start, _)| start));
        let starts = if starts.is_empty() { vec![0] } else { starts };
        starts.into_iter().map(|start| Self::from_pem(&text[start..])).collect()
    }

    fn der(&self) -> Vec<u8> {
        [DER_PREFIX, &self.0].concat()
    }

    pub fn pem(&self) -> String {
        format!("-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----\n", STANDARD.encode(self.der()))
    }

    pub fn id(&self) -> String {
        format!("sha256:{}", digest::of_bytes(self.der()))
    }

    /// Nothing of the statement is parsed before its signature has passed.
    pub fn open(&self, envelope: &Envelope) -> Result<Statement, Invalid> {
        let payload = decode_envelope_field(&envelope.payload).unwrap_or_default();
        let (key, message) = (UnparsedPublicKey::new(&ED25519, &self.0), signed_form(&payload));
        let mut signatures = envelope.signatures.iter().filter_map(|one| decode_envelope_field(&one.sig));
        if envelope.payload_type != STATEMENT_TYPE
            || !signatures.any(|one| key.verify(&message, &one).is_ok())
        {
            return Err(Invalid::Signature(self.id()));
        }
        serde_json::from_slice(&payload).ok().filter(Statement::is_receipt).ok_or(Invalid::Foreign)
    }
}

pub struct Signer(Ed25519KeyPair);

impl Signer {
    /// The key is made if the file is missing.
    pub fn open(path: &Path) -> io::Result<Self> {
        key_file::make(path)?;
        let pair = key_file::read(path)?.and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok());
        pair.map(Self).ok_or_else(|| io::Error::other(format!("cannot use the key {}", path.display())))
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().to_vec())
    }

    pub fn sign(&self, statement: &Statement) -> serde_json::Result<Envelope> {
        let payload = serde_json::to_vec(statement)?;
        let sig = STANDARD.encode(self.0.sign(&signed_form(&payload)));
        Ok(Envelope {
            payload_type: STATEMENT_TYPE.into(),
            payload: STANDARD.encode(payload),
            signatures: vec![Signature { keyid: self.public_key().id(), sig }],
        })
    }
}
