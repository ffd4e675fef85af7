//! MicroVMs. An image and size that is used more than once gets a snapshot, and its sandboxes are clones of that.

mod api;
mod bare;
mod boot;
mod collection;
mod initramfs;
mod jail;
mod revival;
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

pub use self::bare::{BareJail, BareVm, EmptyJail};
use self::jail::Jail;
pub use self::revival::{NotRevived, Revival};
pub use self::saved::{Incompatible, Saved};
use self::snapshot::Snapshot;
use self::snapshots::Snapshots;
pub use self::vmm::Guest;
use self::vmm::Vmm;
use super::machine::{self, Processes};
use super::{Machine, Outlook, Priority, Sites};
use crate::assets::firecracker::Release;
use crate::assets::kernel::Kernel;
use crate::config::{Current, mib_to_bytes};
use crate::host;
use crate::network::{Device, Network};
use crate::policy::{DiskRate, Shape};
use crate::record::{Size, Start};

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
    sites: Arc<Sites>,
    start_timeout: Duration,
}

impl Parts {
    fn connect(&self, jail: Jail) -> io::Result<(Jail, Network)> {
        let ceiling = self.config.get().egress.ceiling();
        Network::create(Device::Tap { owner: jail.site.uid }, &ceiling).map(|network| (jail, network))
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
        sites: Arc<Sites>,
    ) -> io::Result<Arc<Self>> {
        let config = current.get();
        host::check_kvm()
            .and_then(|()| host::check_jail_mount(&config.state_dir))
            .map_err(io::Error::other)?;
        let release = Release::require(&config.assets_dir, config.allow_outdated_runtime)?;
        let kernel = Kernel::require(&config.assets_dir)?;
        let start_timeout = config.start_timeout();
        let parts = Arc::new(Parts { release, kernel, agent, config: current.clone(), sites, start_timeout });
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

    pub async fn prepare(
        self: &Arc<Self>,
        blueprint: Blueprint,
        priority: Priority,
        outlook: Outlook,
    ) -> io::Result<Shell> {
        let (snapshot, owned) =
            (self.snapshots.obtain(&blueprint, outlook).await?.map(Arc::new), blueprint.clone());
        let source = snapshot.clone();
        let furnish = move |parts: &Parts| {
            let mut jail = Jail::new(parts, owned.size, priority)?;
            match source {
                Some(snapshot) => snapshot.furnish(&mut jail, &owned)?,
                None => boot::furnish(&mut jail, parts, &owned)?,
            }
            parts.connect(jail)
        };
        let (vmm, network) = Vmm::launch(&self.parts, furnish).await?;
        Ok(Shell { firecracker: Arc::clone(self), blueprint, snapshot, vmm, network })
    }
}

/// A jailed VMM with its disk and its network, and no guest yet.
pub struct Shell {
    firecracker: Arc<Firecracker>,
    blueprint: Blueprint,
    /// With none, the guest boots.
    snapshot: Option<Arc<Snapshot>>,
    vmm: Vmm,
    network: Network,
}

impl Shell {
    pub(super) fn processes(&self) -> &Processes {
        &self.vmm.processes
    }

    pub async fn start(self) -> io::Result<Machine> {
        let (firecracker, blueprint) = (Arc::clone(&self.firecracker), self.blueprint.clone());
        let (priority, has_snapshot) = (self.processes().site.priority.clone(), self.snapshot.is_some());
        match self.start_once().await {
            Err(error) if has_snapshot && error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!(%error, "starting again, from a sound snapshot");
                firecracker.prepare(blueprint, priority, Outlook::More).await?.start_once().await
            }
            outcome => outcome,
        }
    }

    /// `InvalidData` blames the snapshot.
    async fn start_once(self) -> io::Result<Machine> {
        let Self { firecracker, blueprint, snapshot, vmm, network } = self;
        let (guest, start) = match snapshot {
            None => boot::boot(&vmm, blueprint.size, blueprint.disk_rate, false)
                .await
                .map(|()| (vmm.guest(), Start::Cold))?,
            Some(snapshot) if !snapshot.is_unchanged() => {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "the snapshot's files have changed"));
            }
            Some(snapshot) => {
                let restored = vmm.restore(Arc::clone(&snapshot)).await;
                if restored.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
                    firecracker.snapshots.condemn(&snapshot);
                }
                (restored?, Start::Snapshot)
            }
        };
        let guest = machine::Guest::Firecracker(guest);
        Ok(Machine { guest, processes: vmm.processes, network: Arc::new(network), start })
    }
}
