//! MicroVMs. An image and size that is used more than once gets a snapshot, and its sandboxes are clones of that.

mod api;
mod bare;
mod boot;
mod collection;
mod initramfs;
mod jail;
mod prepared;
mod restore;
mod saved;
pub(super) mod saving;
mod snapshot;
mod snapshots;
mod vmm;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use embercell_images::Image;
use embercell_policy::config::{Current, mib_to_bytes};
use embercell_policy::{DiskRate, Shape};
use embercell_sys::host;
use embercell_types::record::Size;

use self::jail::Jail;
use self::snapshots::Snapshots;
use self::vmm::Vmm;
use super::HostAllocator;
use crate::assets::firecracker::Release;
use crate::assets::kernel::Kernel;
use crate::network::{Device, Network};

pub use self::bare::{BareJail, BareVm, EmptyJail};
pub use self::prepared::PreparedVmm;
pub use self::restore::{Restore, RestoreError};
pub use self::saved::{Incompatible, Saved};
pub use self::vmm::Guest;

/// The names inside every jail. A snapshot records them, so each clone finds its own files there.
mod names {
    pub const API_SOCKET: &str = "api.sock";
    pub const VSOCK: &str = "vsock.sock";
    pub const KERNEL: &str = "vmlinux";
    pub const INITRAMFS: &str = "initramfs";
    pub const IMAGE: &str = "image.erofs";
    pub const DISK: &str = "disk.ext4";
    pub const STATE: &str = "state";
    pub const MEMORY: &str = "memory";

    pub const OF_SNAPSHOT: [&str; 3] = [STATE, MEMORY, DISK];
}

/// What every microVM of this daemon is made from.
struct Parts {
    release: Release,
    kernel: Kernel,
    agent: &'static [u8],
    config: Current,
    allocator: Arc<HostAllocator>,
    start_timeout: Duration,
}

impl Parts {
    fn connect(&self, jail: Jail) -> io::Result<(Jail, Network)> {
        let ceiling = self.config.get().egress.ceiling();
        Network::create(Device::Tap { owner: jail.resources.uid }, &ceiling).map(|network| (jail, network))
    }
}

/// What one microVM is made from. It is all that tells a daemon's snapshots apart.
#[derive(Clone)]
pub struct Blueprint {
    image: Image,
    size: Size,
    disk_rate: DiskRate,
}

impl Blueprint {
    pub fn new(shape: &Shape, image: Image) -> Self {
        Self { image, size: shape.size(), disk_rate: shape.disk_rate() }
    }
}

pub struct Firecracker {
    parts: Arc<Parts>,
    kernel_release: Option<String>,
    assets_dir: PathBuf,
    allow_outdated: bool,
    pub snapshots: Arc<Snapshots>,
}

impl Firecracker {
    pub fn open(
        current: &Current,
        snapshot_dir: &Path,
        agent: &'static [u8],
        allocator: Arc<HostAllocator>,
    ) -> io::Result<Arc<Self>> {
        let config = current.get();
        host::check_kvm()
            .and_then(|()| host::check_jail_mount(&config.state_dir))
            .map_err(io::Error::other)?;
        let release = Release::require(&config.assets_dir, config.allow_outdated_runtime)?;
        let kernel = Kernel::require(&config.assets_dir)?;
        let start_timeout = config.start_timeout();
        let parts =
            Arc::new(Parts { release, kernel, agent, config: current.clone(), allocator, start_timeout });
        let snapshots =
            Snapshots::new(snapshot_dir, mib_to_bytes(config.capacity.snapshots_mib), Arc::clone(&parts));
        let (assets_dir, allow_outdated) = (config.assets_dir.clone(), config.allow_outdated_runtime);
        Ok(Arc::new(Self {
            kernel_release: parts.kernel.release()?,
            assets_dir,
            allow_outdated,
            parts,
            snapshots,
        }))
    }

    pub fn version(&self) -> String {
        self.parts.release.version().to_string()
    }

    /// Its release and its hash.
    pub fn kernel(&self) -> (Option<String>, String) {
        (self.kernel_release.clone(), self.parts.kernel.sha256().to_owned())
    }
}
