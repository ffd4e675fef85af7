//! What `embercell setup` puts under `assets_dir`, images aside.

pub mod firecracker;
pub mod kernel;

/// The name, on an asset's shelf, of the entry that new sandboxes use.
const CURRENT: &str = "current";
