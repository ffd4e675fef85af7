//! Starts, confines and destroys the machines that sandboxes run in, and their gateway.

mod boundary;
mod cgroup;
mod console;
mod ext4;
mod firecracker;
mod gateway;
mod gvisor;
mod launch;
mod machine;
mod site;
mod socket;
mod uids;

use std::io;
use std::path::Path;
use std::sync::Arc;

use embercell_images::Image;
use tokio::sync::OnceCell;

use self::firecracker::Firecracker;
pub use self::gateway::GatewayProcess;
use self::gvisor::Gvisor;
pub use self::machine::Machine;
pub use self::site::Sites;
use crate::config::Config;
use crate::policy::Profile;
use crate::record::Runtime;

/// Each runtime is opened when it is first needed, so the lack of one stops only the tiers that use it.
pub struct Runtimes {
    config: Config,
    snapshot_dir: Box<Path>,
    agent: &'static [u8],
    sites: Arc<Sites>,
    firecracker: OnceCell<Firecracker>,
    gvisor: OnceCell<Gvisor>,
}

impl Runtimes {
    pub fn new(config: &Config, snapshot_dir: &Path, agent: &'static [u8], sites: Arc<Sites>) -> Self {
        let (firecracker, gvisor) = Default::default();
        Self { config: config.clone(), snapshot_dir: snapshot_dir.into(), agent, sites, firecracker, gvisor }
    }

    /// Starts a machine on the profile's runtime. There is no other to fall back to.
    pub async fn start(&self, profile: &Profile, image: &Image) -> io::Result<Machine> {
        let (config, sites) = (&self.config, || Arc::clone(&self.sites));
        match profile.runtime() {
            Runtime::Firecracker => {
                let open = async || Firecracker::open(config, &self.snapshot_dir, self.agent, sites());
                self.firecracker.get_or_try_init(open).await?.start(profile, image).await
            }
            Runtime::Gvisor => {
                let open = async || Gvisor::open(config, self.agent, sites());
                self.gvisor.get_or_try_init(open).await?.start(profile, image).await
            }
        }
    }
}
