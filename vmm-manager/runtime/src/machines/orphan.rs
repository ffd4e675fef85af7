//! A machine that an earlier daemon left running.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use embercell_policy::config::Config;
use embercell_sys::threads::blocking;

use super::console::Console;
use super::firecracker::MicroVm;
use super::gvisor::Runsc;
use super::machine::{Backend, Machine};
use super::processes::Processes;
use super::record::{GuestRecord, MachineRecord};
use super::resources::HostAllocator;
use super::resources::HostResources;
use crate::network::Network;

/// Dropping it destroys the machine.
pub struct Orphan {
    resources: HostResources,
    record: MachineRecord,
}

impl Orphan {
    /// `allocator` must have been opened with this record.
    pub fn claim(allocator: &Arc<HostAllocator>, record: MachineRecord) -> Self {
        Self { resources: allocator.reclaim(&record), record }
    }

    pub fn folder(&self) -> &Path {
        &self.resources.folder
    }

    /// Whether the host killed a process because the workload passed its memory limit. That happens only under
    /// gVisor.
    pub fn ran_out_of_memory(&self) -> bool {
        matches!(self.record.guest, GuestRecord::Gvisor(_)) && self.resources.ran_out_of_memory()
    }

    pub async fn adopt(self, config: &Config) -> io::Result<Machine> {
        let Self { resources, record } = self;
        let died = || io::Error::other("its process exited while the server was not running");
        // It may have been halted, or frozen by the disk throttle. On cgroup v1 that also keeps a killed process
        // alive.
        resources.cgroup.freeze(false).map_err(|_| died())?;
        let (backend, namespace) = match record.guest {
            GuestRecord::Firecracker => {
                let vmm = resources.only_process().ok_or_else(died)?;
                (Backend::Firecracker(MicroVm::new(&resources, None)), format!("/proc/{vmm}/ns/net").into())
            }
            GuestRecord::Gvisor(runsc) => {
                let runsc = Runsc::find(&resources, runsc).map_err(|_| died())?;
                let namespace = runsc.network_namespace();
                (Backend::Gvisor(Box::new(runsc)), namespace)
            }
        };
        let namespace = File::open(namespace).map_err(|_| died())?;
        if namespace.metadata()?.ino() != record.network_inode {
            return Err(io::Error::other("it is no longer in its own network namespace"));
        }
        let ceiling = config.egress.ceiling();
        let network = Arc::new(blocking(move || Network::rejoin(namespace, &ceiling)).await?);
        let processes =
            Processes { resources, console: Console::lost()?, start_timeout: config.start_timeout() };
        let machine = Machine { backend, processes, network, start: record.start, versions: None };
        // The earlier daemon may have died while it saved the machine.
        machine.resume().await.map(|()| machine)
    }
}
