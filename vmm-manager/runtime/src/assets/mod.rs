//! What `embercell setup` puts under `assets_dir`, images aside.

pub mod bundle;
pub mod firecracker;
pub mod gvisor;
pub mod kernel;

use std::io;
use std::path::Path;

use embercell_policy::config::Config;
use embercell_types::record::Runtime;
use embercell_types::request::Tier;

/// The name, on an asset's shelf, of the entry that new sandboxes use.
const CURRENT: &str = "current";

/// Whether all that `runtime` needs is installed, in a version that may guard `tier`.
pub fn check(config: &Config, tier: Tier, runtime: Runtime) -> io::Result<()> {
    let (assets_dir, allow_outdated) = (&config.assets_dir, config.allow_outdated_runtime);
    match runtime {
        Runtime::Firecracker => {
            firecracker::Release::require(assets_dir, allow_outdated)?;
            kernel::Kernel::require(assets_dir).map(drop)
        }
        Runtime::Gvisor => {
            gvisor::Release::require(assets_dir)?.check_for(tier, allow_outdated).map_err(io::Error::other)
        }
    }
}

fn missing(assets_dir: &Path, what: &str) -> io::Error {
    io::Error::other(format!("{} has no {what}; run `embercell setup`", assets_dir.display()))
}

fn check_download(found: &str, pinned: &str) -> io::Result<()> {
    match found == pinned {
        true => Ok(()),
        false => Err(io::Error::other(format!("the download's checksum is {found}, not {pinned}"))),
    }
}
