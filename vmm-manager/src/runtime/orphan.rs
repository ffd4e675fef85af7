//! A machine that an earlier daemon left running.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use super::console::Console;
use super::machine::{Guest, Machine};
use super::processes::Processes;
use super::site::Site;
use super::trace::{GuestTrace, Trace};
use super::{Sites, firecracker, gvisor};
use crate::config::Config;
use crate::network::Network;
use crate::util::blocking;

/// Dropping it destroys it, as it does a machine.
pub struct Orphan {
    site: Site,
    trace: Trace,
}

impl Orphan {
    /// `sites` must have been opened with this trace.
    pub fn claim(sites: &Arc<Sites>, trace: Trace) -> Self {
        Self { site: sites.reclaim(&trace), trace }
    }

    pub fn folder(&self) -> &Path {
        &self.site.folder
    }

    /// Whether the host killed for a workload that passed its memory limit, as only gVisor has it do.
    pub fn ran_out_of_memory(&self) -> bool {
        matches!(self.trace.guest, GuestTrace::Gvisor(_)) && self.site.ran_out_of_memory()
    }

    pub async fn adopt(self, config: &Config) -> io::Result<Machine> {
        let Self { site, trace } = self;
        let died = || io::Error::other("its process exited while the server was not running");
        // It may have been halted, or held for its disk rate. On cgroup v1 that also keeps a killed one alive.
        site.cgroup.freeze(false).map_err(|_| died())?;
        let (guest, namespace) = match trace.guest {
            GuestTrace::Firecracker => {
                let vmm = site.only_process().ok_or_else(died)?;
                (Guest::Firecracker(firecracker::Guest::of(&site)), format!("/proc/{vmm}/ns/net").into())
            }
            GuestTrace::Gvisor(runsc) => {
                let guest = gvisor::Guest::find(&site, runsc).map_err(|_| died())?;
                let namespace = guest.network_namespace();
                (Guest::Gvisor(Box::new(guest)), namespace)
            }
        };
        let namespace = File::open(namespace).map_err(|_| died())?;
        if namespace.metadata()?.ino() != trace.network_inode {
            return Err(io::Error::other("it is no longer in its own network namespace"));
        }
        let ceiling = config.egress.ceiling();
        let network = Arc::new(blocking(move || Network::rejoin(namespace, &ceiling)).await?);
        let processes = Processes { site, console: Console::lost()?, start_timeout: config.start_timeout() };
        let machine = Machine { guest, processes, network, start: trace.start };
        // That daemon may have died while it saved the machine.
        machine.carry_on().await.map(|()| machine)
    }
}
