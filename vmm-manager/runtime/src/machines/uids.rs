//! A user id for each sandbox, from a block that no other `state_dir` on this machine has.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Mutex;
use std::{fs, io};

use embercell_sys::error::IoContext;
use embercell_sys::files::{make_private_folder, names_in};
use embercell_sys::threads::lock;

/// Each block is a link to the `state_dir` that owns it. The links last until a reboot, as sandboxes can.
pub const REGISTRY: &str = "/run/embercell/uid-blocks";

/// Above the ranges that useradd and systemd hand out, and below 2^31.
const FIRST_UID: u32 = 0x7000_0000;
const BLOCK_SIZE: u32 = 8192;
const BLOCKS: u32 = 32_000;

pub struct Uids {
    first: u32,
    in_use: Mutex<BTreeSet<u32>>,
}

impl Uids {
    pub fn claim_block(registry: &Path, state_dir: &Path) -> io::Result<Self> {
        make_private_folder(registry)?;
        // Its own block is tried first. A lower one may have come free, but its running sandboxes have ids from this
        // one.
        let is_own =
            |block: &u32| fs::read_link(registry.join(block.to_string())).is_ok_and(|to| to == state_dir);
        let own = names_in(registry)?.iter().filter_map(|name| name.parse().ok()).find(is_own);
        for block in own.into_iter().chain(0..BLOCKS) {
            let link = registry.join(block.to_string());
            match symlink(state_dir, &link) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(error).at("make", &link);
                }
                _ if fs::read_link(&link).at("read", &link)? == state_dir => {
                    return Ok(Self { first: FIRST_UID + block * BLOCK_SIZE, in_use: Mutex::default() });
                }
                _ => {}
            }
        }
        Err(io::Error::other(format!("every block of user ids in {} is taken", registry.display())))
    }

    /// Frees the block of a `state_dir` that has no sandbox and is being removed.
    pub fn release_block(registry: &Path, state_dir: &Path) -> io::Result<()> {
        let links = names_in(registry)?.into_iter().map(|block| registry.join(block));
        let mut own = links.filter(|link| fs::read_link(link).is_ok_and(|owner| owner == state_dir));
        own.try_for_each(|link| fs::remove_file(&link).at("remove", &link))
    }

    pub fn take(&self) -> io::Result<u32> {
        let mut in_use = lock(&self.in_use);
        let free = (self.first..self.first + BLOCK_SIZE).find(|uid| in_use.insert(*uid));
        free.ok_or_else(|| io::Error::other("every sandbox user id is in use"))
    }

    /// Marks the id of a sandbox that an earlier daemon left running as in use.
    pub fn reserve(&self, uid: u32) {
        lock(&self.in_use).insert(uid);
    }

    /// Call it only once no process runs as `uid` and no file belongs to it.
    pub fn give_back(&self, uid: u32) {
        lock(&self.in_use).remove(&uid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_dirs_get_separate_blocks_and_keep_them() {
        let registry = tempfile::tempdir().unwrap();
        let first_uid =
            |state_dir: &str| Uids::claim_block(registry.path(), state_dir.as_ref()).unwrap().first;
        assert_eq!(["/a", "/b", "/a"].map(first_uid), [FIRST_UID, FIRST_UID + BLOCK_SIZE, FIRST_UID]);
        Uids::release_block(registry.path(), "/a".as_ref()).unwrap();
        assert_eq!(["/b", "/c"].map(first_uid), [FIRST_UID + BLOCK_SIZE, FIRST_UID]);
    }

    #[test]
    fn a_uid_is_reused_only_after_it_is_given_back() {
        let uids = Uids { first: 10, in_use: Mutex::default() };
        assert_eq!([uids.take().unwrap(), uids.take().unwrap()], [10, 11]);
        uids.give_back(10);
        assert_eq!([uids.take().unwrap(), uids.take().unwrap()], [10, 12]);
    }
}
