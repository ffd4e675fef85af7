//! Starts, confines and destroys the machines that sandboxes run in, and their gateway.

mod boundary;
mod burst_turn;
pub mod census;
mod console;
mod firecracker;
mod gateway;
mod gvisor;
mod launch;
mod machine;
mod monitor;
mod orphan;
mod prepared;
mod priority;
mod processes;
mod record;
mod resources;
pub mod runc;
mod uids;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use embercell_images::Image;
use embercell_policy::Shape;
use embercell_policy::config::Current;
use embercell_types::record::{Runtime, Versions};
use tokio::sync::OnceCell;

use self::firecracker::Firecracker;
use self::gvisor::Gvisor;

pub use self::firecracker::{BareJail, BareVm, EmptyJail, Incompatible, Restore, RestoreError, Saved};
pub use self::gateway::GatewayProcess;
pub use self::machine::Machine;
pub use self::monitor::{Monitor, Timer};
pub use self::orphan::Orphan;
pub use self::prepared::PreparedInstance;
pub use self::priority::Priority;
pub use self::record::{MachineRecord, this_boot};
pub use self::resources::HostAllocator;

const COLLECT_EVERY: Duration = Duration::from_secs(60);

/// Whether more sandboxes of a shape are expected, which is when a snapshot pays.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpectedUse {
    Unknown,
    More,
}

/// Each runtime is opened when it is first needed, so the lack of one stops only the tiers that use it.
pub struct Runtimes {
    config: Current,
    snapshot_dir: Box<Path>,
    agent: &'static [u8],
    allocator: Arc<HostAllocator>,
    firecracker: OnceCell<Arc<Firecracker>>,
    gvisor: OnceCell<Gvisor>,
}

impl Runtimes {
    pub fn new(
        config: &Current,
        snapshot_dir: &Path,
        agent: &'static [u8],
        allocator: Arc<HostAllocator>,
    ) -> Self {
        let (firecracker, gvisor) = Default::default();
        Self {
            config: config.clone(),
            snapshot_dir: snapshot_dir.into(),
            agent,
            allocator,
            firecracker,
            gvisor,
        }
    }

    async fn firecracker(&self) -> io::Result<&Arc<Firecracker>> {
        let open = async || {
            Firecracker::open(&self.config, &self.snapshot_dir, self.agent, Arc::clone(&self.allocator))
        };
        self.firecracker.get_or_try_init(open).await
    }

    async fn gvisor(&self) -> io::Result<&Gvisor> {
        self.gvisor
            .get_or_try_init(async || Gvisor::open(&self.config, self.agent, Arc::clone(&self.allocator)))
            .await
    }

    /// For each task, because a release of gVisor grows old while the daemon runs.
    pub async fn check_fit(&self, shape: &Shape) -> io::Result<()> {
        match shape.runtime() {
            Runtime::Firecracker => Ok(()),
            Runtime::Gvisor => self.gvisor().await?.check_for(shape.tier()),
        }
    }

    /// Of what makes this daemon's sandboxes of that shape.
    pub async fn versions(&self, shape: &Shape) -> io::Result<Versions> {
        let (runtime, kernel) = match shape.runtime() {
            Runtime::Firecracker => {
                self.firecracker().await.map(|one| (one.version(), Some(one.kernel())))?
            }
            Runtime::Gvisor => (self.gvisor().await?.version(), None),
        };
        let (guest_kernel, guest_kernel_sha256) = kernel.unzip();
        Ok(Versions {
            embercell: env!("CARGO_PKG_VERSION").into(),
            host_kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into_owned(),
            runtime,
            guest_kernel: guest_kernel.flatten(),
            guest_kernel_sha256,
        })
    }

    /// On the shape's runtime. There is no other to fall back to.
    pub async fn prepare(
        &self,
        shape: &Shape,
        image: Image,
        priority: Priority,
        expected_use: ExpectedUse,
    ) -> io::Result<PreparedInstance> {
        self.check_fit(shape).await?;
        match shape.runtime() {
            Runtime::Firecracker => {
                let blueprint = firecracker::Blueprint::new(shape, image.clone());
                let prepared = self.firecracker().await?.prepare(blueprint, priority, expected_use).await?;
                Ok(PreparedInstance::of_firecracker(prepared, image))
            }
            Runtime::Gvisor => Ok(PreparedInstance::of_gvisor(
                self.gvisor().await?.prepare(shape, &image, priority).await?,
                image,
            )),
        }
    }

    /// Also returns the versions of what it now runs on.
    pub async fn restore_saved(
        &self,
        shape: &Shape,
        restore: Restore,
    ) -> Result<(Machine, Versions), RestoreError> {
        let mut versions = self.versions(shape).await?;
        if restore.with_memory {
            let Versions { guest_kernel, guest_kernel_sha256, .. } = restore.saved.manifest.versions.clone();
            versions = Versions { guest_kernel, guest_kernel_sha256, ..versions };
        }
        let (machine, runtime) = self.firecracker().await?.restore_saved(shape, restore).await?;
        Ok((machine, Versions { runtime, ..versions }))
    }

    /// For the benchmark's baselines.
    pub async fn bare_jail(&self, shape: &Shape, image: Image) -> io::Result<BareJail> {
        self.firecracker().await?.bare_jail(firecracker::Blueprint::new(shape, image)).await
    }

    pub async fn empty_jail(&self, shape: &Shape, image: Image) -> io::Result<EmptyJail> {
        self.firecracker().await?.empty_jail(firecracker::Blueprint::new(shape, image)).await
    }

    /// Never returns. A snapshot that is over the budget can go only once it is no longer in use.
    pub async fn keep_collecting(&self) {
        loop {
            if let Some(firecracker) = self.firecracker.get() {
                firecracker.snapshots.collect().await;
            }
            tokio::time::sleep(COLLECT_EVERY).await;
        }
    }
}
