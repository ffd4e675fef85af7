//! The idempotency keys of a sandbox's forgotten commands, so that a late retry does not run one again.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use embercell_sys::error::{IoContext, unless_missing};
use sha2::{Digest, Sha256};

const DIGEST_BYTES: usize = 16;
/// When the newer file has this many, it replaces the older one.
const KEYS_PER_FILE: u64 = 32_768;

/// Two files of keys' digests. The caller makes one call at a time.
pub struct UsedKeys {
    newer: PathBuf,
    older: PathBuf,
}

fn digest_of(key: &str) -> Vec<u8> {
    Sha256::digest(key)[..DIGEST_BYTES].to_vec()
}

impl UsedKeys {
    pub fn in_folder(folder: &Path) -> Self {
        Self { newer: folder.join("used-keys"), older: folder.join("used-keys.old") }
    }

    pub fn contains(&self, key: &str) -> io::Result<bool> {
        let digest = digest_of(key);
        for path in [&self.newer, &self.older] {
            let digests = unless_missing(fs::read(path)).at("read", path)?.unwrap_or_default();
            if digests.as_chunks::<DIGEST_BYTES>().0.iter().any(|stored| *stored == *digest) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn add(&self, key: &str) -> io::Result<()> {
        let add = || {
            let file = File::options().write(true).create(true).truncate(false).open(&self.newer)?;
            // It writes over a digest that was cut short.
            let count = file.metadata()?.len() / DIGEST_BYTES as u64;
            file.write_all_at(&digest_of(key), count * DIGEST_BYTES as u64)?;
            if count + 1 >= KEYS_PER_FILE { fs::rename(&self.newer, &self.older) } else { Ok(()) }
        };
        add().at("write", &self.newer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_known_until_a_whole_file_of_newer_ones_replaces_its_file() {
        let folder = tempfile::tempdir().unwrap();
        let keys = UsedKeys::in_folder(folder.path());
        fs::write(&keys.newer, "cut short").unwrap();
        (1..2 * KEYS_PER_FILE).for_each(|number| keys.add(&number.to_string()).unwrap());
        let known = |wanted: [&str; 3]| wanted.map(|key| keys.contains(key).unwrap());
        assert_eq!(known(["1", "40000", "last"]), [true, true, false]);
        keys.add("last").unwrap();
        assert_eq!(known(["1", "40000", "last"]), [false, true, true]);
    }
}
