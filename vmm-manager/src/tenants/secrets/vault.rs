//! Seals secrets' values with a key that is kept outside the database.
//!
//! A sealed value is `1:` and the hex of a 12-byte nonce and the
//! ChaCha20-Poly1305 ciphertext. Where the value may go is authenticated with it, so editing a row
//! cannot send it elsewhere.

use std::io;
use std::path::Path;

use embercell_sys::error::IoContext;
use embercell_sys::key_file;
use embercell_sys::random::random_bytes;
use embercell_types::tenancy::Secret;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

const FORMAT: &str = "1:";

pub struct Vault(LessSafeKey);

fn binding(secret: &Secret) -> Aad<String> {
    Aad::from(serde_json::json!([secret.tenant, secret.name, secret.header, secret.hosts]).to_string())
}

impl Vault {
    pub fn open(path: &Path) -> io::Result<Self> {
        let lost =
            "the key to the stored secrets is missing; restore it, or delete them all and make them again";
        let key = key_file::read(path)?.ok_or(io::Error::other(lost)).at("read", path)?;
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, &key).map_err(|_| io::Error::other("cannot use the key"))?;
        Ok(Self(LessSafeKey::new(key)))
    }

    pub fn seal(&self, secret: &Secret, value: String) -> io::Result<String> {
        let (nonce, mut bytes) = (random_bytes::<NONCE_LEN>()?, value.into_bytes());
        let sealed =
            self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), binding(secret), &mut bytes);
        sealed.map_err(|_| io::Error::other("cannot seal a secret"))?;
        Ok(format!("{FORMAT}{}{}", hex::encode(nonce), hex::encode(bytes)))
    }

    pub fn unseal(&self, secret: &Secret, sealed: &str) -> io::Result<String> {
        let unseal = || {
            let mut bytes = hex::decode(sealed.strip_prefix(FORMAT)?).ok()?;
            let (nonce, rest) = bytes.split_first_chunk_mut()?;
            let value =
                self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), binding(secret), rest).ok()?;
            String::from_utf8(value.to_vec()).ok()
        };
        unseal().ok_or_else(|| {
            io::Error::other(format!(
                "the secret {} was sealed with another key, or has been altered; replace it",
                secret.name
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret() -> Secret {
        let [name, tenant, owner, header] = ["token", "acme", "ci", "Authorization"].map(String::from);
        let (hosts, time) = (vec!["api.example.com".parse().unwrap()], jiff::Timestamp::UNIX_EPOCH);
        Secret {
            name,
            tenant,
            owner,
            visibility: Default::default(),
            hosts,
            header,
            created_at: time,
            updated_at: time,
        }
    }

    #[test]
    fn a_value_opens_only_with_its_key_and_for_its_own_binding() {
        let folder = tempfile::tempdir().unwrap();
        let [vault, other] = ["a", "b"].map(|name| {
            key_file::make(&folder.path().join(name)).unwrap();
            Vault::open(&folder.path().join(name)).unwrap()
        });
        let sealed = vault.seal(&secret(), "value".into()).unwrap();
        assert_eq!(vault.unseal(&secret(), &sealed).unwrap(), "value");
        assert!(other.unseal(&secret(), &sealed).is_err());
        for altered in [
            Secret {
                visibility: Default::default(),
                hosts: vec!["evil.example".parse().unwrap()],
                ..secret()
            },
            Secret { header: "User-Agent".into(), ..secret() },
            Secret { tenant: "other".into(), ..secret() },
            Secret { name: "other".into(), ..secret() },
        ] {
            assert!(vault.unseal(&altered, &sealed).is_err());
        }
    }

    #[test]
    fn the_first_format_still_opens() {
        let vault = Vault(LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &[7; 32]).unwrap()));
        let sealed = "1:000102030405060708090a0b5a149d5609a501b035463554f2d390baa803248db0";
        assert_eq!(vault.unseal(&secret(), sealed).unwrap(), "value");
    }
}
