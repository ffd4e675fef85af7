//! What the installers of all assets share.

use std::io;
use std::path::Path;

/// The name, in an asset's content folder, of the entry that new sandboxes use.
pub const CURRENT: &str = "current";

pub fn missing(assets_dir: &Path, what: &str) -> io::Error {
    io::Error::other(format!("{} has no {what}; run `embercell setup`", assets_dir.display()))
}

pub fn check_download(found: &str, pinned: &str) -> io::Result<()> {
    match found == pinned {
        true => Ok(()),
        false => Err(io::Error::other(format!("the download's checksum is {found}, not {pinned}"))),
    }
}
