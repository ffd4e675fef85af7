//! Hashes in lower-case hex: SHA-256, unless a name says otherwise.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha2::{Digest, Sha256, Sha512};

use crate::error::Doing;

#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finalize())
    }
}

pub fn of_bytes(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn of_file(path: &Path) -> io::Result<String> {
    hash_file(path, Sha256::new())
}

pub fn sha512_of_file(path: &Path) -> io::Result<String> {
    hash_file(path, Sha512::new())
}

fn hash_file(path: &Path, mut hasher: impl Digest) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path).at("open", path)?);

    loop {
        let chunk = reader.fill_buf().at("read", path)?;
        let length = chunk.len();
        if length == 0 {
            return Ok(hex::encode(hasher.finalize()));
        }
        hasher.update(chunk);
        reader.consume(length);
    }
}
