//! What all of a daemon's microVMs are made from.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use embercell_policy::config::Current;
use embercell_sys::host;
use embercell_types::record::Versions;

use crate::assets::firecracker::Release;
use crate::assets::kernel::Kernel;
use crate::machines::record::host_versions;
use crate::machines::resources::HostAllocator;

pub struct VmmContext {
    pub release: Release,
    pub kernel: Kernel,
    pub agent: &'static [u8],
    /// Of a microVM that boots now.
    pub versions: Versions,
    pub config: Current,
    pub allocator: Arc<HostAllocator>,
    pub start_timeout: Duration,
}

impl VmmContext {
    /// Blocks.
    pub fn open(current: Current, agent: &'static [u8], allocator: Arc<HostAllocator>) -> io::Result<Self> {
        let config = current.get();
        host::check_kvm()
            .and_then(|()| host::check_jail_mount(&config.state_dir))
            .map_err(io::Error::other)?;
        let release = Release::require(&config.assets_dir, config.allow_outdated_runtime)?;
        let kernel = Kernel::require(&config.assets_dir)?;
        let versions = Versions {
            guest_kernel: kernel.release()?,
            guest_kernel_sha256: Some(kernel.sha256().to_owned()),
            ..host_versions(release.version().to_string())?
        };
        let start_timeout = config.start_timeout();
        Ok(Self { release, kernel, agent, versions, config: current, allocator, start_timeout })
    }
}
