//! MicroVMs. A guest boots once for each image and size, and every sandbox is a clone of its snapshot.

mod api;
mod initramfs;
mod jail;
mod snapshot;
mod vmm;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use embercell_egress::rules::Ceiling;
use embercell_images::Image;
use embercell_images::error::Doing;
use serde_json::json;

use self::jail::Jail;
use self::snapshot::{Blueprint, Snapshot, Snapshots};
pub use self::vmm::Guest;
use self::vmm::Vmm;
use super::{Machine, Sites, ext4};
use crate::assets::firecracker::Release;
use crate::assets::kernel::Kernel;
use crate::config::Config;
use crate::host;
use crate::policy::Profile;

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
}

/// What every microVM of this daemon is made from.
struct Parts {
    release: Release,
    kernel: Kernel,
    agent: &'static [u8],
    ceiling: Ceiling,
    sites: Arc<Sites>,
    start_timeout: Duration,
}

pub struct Firecracker {
    parts: Arc<Parts>,
    snapshots: Snapshots,
}

impl Firecracker {
    pub fn open(
        config: &Config,
        snapshot_dir: &Path,
        agent: &'static [u8],
        sites: Arc<Sites>,
    ) -> io::Result<Self> {
        host::check_kvm()
            .and_then(|()| host::check_jail_mount(&config.state_dir))
            .map_err(io::Error::other)?;
        let release = Release::require(&config.assets_dir, config.allow_outdated_runtime)?;
        let kernel = Kernel::require(&config.assets_dir)?;
        let start_timeout = Duration::from_secs(config.start_timeout_seconds.into());
        let parts = Arc::new(Parts {
            release,
            kernel,
            agent,
            ceiling: config.egress.ceiling(),
            sites,
            start_timeout,
        });
        Ok(Self { snapshots: Snapshots::new(snapshot_dir, Arc::clone(&parts)), parts })
    }

    /// Restores a fresh clone. Its guest is running, and still believes that it is the snapshot's.
    pub async fn start(&self, profile: &Profile, image: &Image) -> io::Result<Machine> {
        let blueprint = Blueprint { image, size: profile.size(), disk_rate: profile.disk_rate() };
        let snapshot = self.snapshots.obtain(&blueprint).await?;
        match self.restore(&snapshot, &blueprint).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!(%error, "taking a snapshot again");
                self.restore(&self.snapshots.replace(&snapshot, &blueprint).await?, &blueprint).await
            }
            outcome => outcome,
        }
    }

    /// Fails with `InvalidData` where the snapshot is to blame.
    async fn restore(&self, snapshot: &Snapshot, blueprint: &Blueprint<'_>) -> io::Result<Machine> {
        let (snapshot, erofs) = (snapshot.clone(), blueprint.image.erofs());
        let furnish = move |jail: &mut Jail| {
            snapshot.check()?;
            ext4::copy_sparse(&snapshot.file(names::DISK), &jail.create_file(names::DISK)?)?;
            jail.share(&erofs, names::IMAGE, false)?;
            [names::STATE, names::MEMORY]
                .into_iter()
                .try_for_each(|name| jail.share(&snapshot.file(name), name, false))
        };
        let load = json!({
            "snapshot_path": names::STATE,
            "mem_backend": {"backend_type": "File", "backend_path": names::MEMORY},
            "resume_vm": true,
        });
        let vmm = Vmm::launch(&self.parts, blueprint.size, furnish).await?;
        vmm.processes
            .within_deadline(vmm.api.put("/snapshot/load", load))
            .await
            .doing("restore the snapshot")?;
        Ok(vmm.into_machine())
    }
}
