//! MicroVMs. A guest boots once for each image and size, and every sandbox is a clone of its snapshot.

mod api;
mod disk;
mod initramfs;
mod jail;
mod snapshot;
mod vm;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use embercell_images::Image;
use embercell_images::error::Doing;
use serde_json::json;

use self::jail::{Jail, Share};
use self::snapshot::{Snapshot, Snapshots};
pub use self::vm::Vm;
use super::Sites;
use crate::assets::firecracker::{Release, check_version};
use crate::assets::kernel::Kernel;
use crate::config::Config;
use crate::policy::Profile;
use crate::record::Size;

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
    sites: Arc<Sites>,
    start_timeout: Duration,
}

pub struct Firecracker {
    parts: Arc<Parts>,
    snapshots: Snapshots,
}

impl Firecracker {
    pub fn new(
        config: &Config,
        snapshot_dir: &Path,
        agent: &'static [u8],
        sites: Arc<Sites>,
    ) -> io::Result<Self> {
        let assets = &config.assets_dir;
        let missing =
            |what| io::Error::other(format!("{} has no {what}; run `embercell setup`", assets.display()));
        let release = Release::installed(assets)?.ok_or_else(|| missing("Firecracker"))?;
        check_version(release.version(), config.allow_outdated_runtime).map_err(io::Error::other)?;
        let kernel = Kernel::installed(assets)?.ok_or_else(|| missing("guest kernel"))?;
        let start_timeout = Duration::from_secs(config.start_timeout_seconds.into());
        let parts = Arc::new(Parts { release, kernel, agent, sites, start_timeout });
        Ok(Self { snapshots: Snapshots::new(snapshot_dir, Arc::clone(&parts)), parts })
    }

    /// Restores a fresh clone. Its guest is running, and still believes that it is the snapshot's.
    pub async fn start(&self, profile: &Profile, image: &Image) -> io::Result<Vm> {
        let size = profile.size();
        let snapshot = self.snapshots.obtain(image, size).await?;
        match self.restore(&snapshot, image, size).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!(%error, "taking a snapshot again");
                let snapshot = self.snapshots.replace(&snapshot, image, size).await?;
                self.restore(&snapshot, image, size).await
            }
            outcome => outcome,
        }
    }

    /// Fails with `InvalidData` where the snapshot is to blame.
    async fn restore(&self, snapshot: &Snapshot, image: &Image, size: Size) -> io::Result<Vm> {
        let (snapshot, erofs) = (snapshot.clone(), image.erofs());
        let furnish = move |jail: &Jail| {
            snapshot.check()?;
            disk::copy_sparse(&snapshot.file(names::DISK), &jail.create_file(names::DISK)?)?;
            let [state, memory] =
                [names::STATE, names::MEMORY].map(|name| Share::read_only(snapshot.file(name), name));
            Ok(vec![Share::read_only(erofs, names::IMAGE), state, memory])
        };
        let load = json!({
            "snapshot_path": names::STATE,
            "mem_backend": {"backend_type": "File", "backend_path": names::MEMORY},
            "resume_vm": true,
        });
        let vm = Vm::launch(&self.parts, size, furnish).await?;
        vm.within_deadline(vm.api().put("/snapshot/load", load)).await.doing("restore the snapshot")?;
        Ok(vm)
    }
}
