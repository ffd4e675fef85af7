//! What `embercell setup` puts under `assets_dir`, images aside.

pub mod bundle;
mod common;
pub mod firecracker;
pub mod gvisor;
pub mod kernel;

use std::io;

use embercell_policy::config::Config;
use embercell_types::record::Runtime;
use embercell_types::request::Tier;

/// Whether all that `runtime` needs is installed, in a version that may guard `tier`.
pub fn check(config: &Config, tier: Tier, runtime: Runtime) -> io::Result<()> {
    let assets_dir = &config.assets_dir;
    let allow_outdated = config.allow_outdated_runtime;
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
