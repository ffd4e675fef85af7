//! One `runsc run`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use embercell_policy::DiskRate;
use embercell_protocol::{AGENT_SOCKET, READY_LINE};
use embercell_sys::error::IoContext;
use embercell_sys::host::{CgroupVersion, proc_field};
use embercell_sys::kernel_waits;
use embercell_sys::loop_device::LoopDevice;
use embercell_sys::socket::PinnedSocket;
use embercell_sys::threads::{blocking, on_own_thread};
use embercell_types::record::{Start, Versions};
use nix::sched::{CloneFlags, unshare};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio_util::task::AbortOnDropHandle;

use super::burst;
use super::disk_throttle::DiskThrottle;
use super::layout::BASE;
use super::peak_memory::PeakMemory;
use crate::machines::console::Console;
use crate::machines::launch::{self, Mounts};

use crate::machines::processes::{Processes, Started};
use crate::machines::record::RunscRecord;
use crate::machines::resources::HostResources;
use crate::network::Network;

const KERNEL_PID: &str = "kernel.pid";

/// A sandbox's host resources, disk and network, with no process yet.
pub struct PreparedRunsc {
    pub(super) resources: HostResources,
    pub(super) network: Network,
    pub(super) disk: LoopDevice,
    pub(super) mounts: Mounts,
    pub(super) disk_rate: DiskRate,
    pub(super) start_timeout: Duration,
    pub(super) versions: Versions,
}

impl PreparedRunsc {
    pub(in crate::machines) async fn start(self) -> io::Result<Started<Box<Runsc>>> {
        let Self { resources, network, disk, mounts, disk_rate, start_timeout, versions } = self;
        let (console, console_input) = Console::open()?;
        let device = disk.number;
        let (resources, network, runsc) = blocking(move || {
            let executor = tokio::runtime::Handle::current();
            // On the systrap platform, runsc would leave its kernel among the host's processes.
            let runsc = on_own_thread(|| {
                let _entered = executor.enter();
                unshare(CloneFlags::CLONE_NEWPID).doing("make a PID namespace")?;
                launch::spawn(
                    command(&resources),
                    &resources,
                    Some(network.runtime_namespace()),
                    mounts,
                    console_input,
                )
            })?;
            drop(disk);
            Ok((resources, network, runsc))
        })
        .await?;

        let pid = runsc.id().ok_or_else(|| io::Error::other("runsc is gone"))?;
        let backend = Box::new(Runsc::new(&resources, RunscRecord { pid, device, disk_rate })?);
        let processes = Processes { resources, console, start_timeout };
        processes.until_printed(READY_LINE).await.doing("start gVisor")?;
        Ok(Started { backend, processes, network, start: Start::Cold, versions })
    }
}

fn command(resources: &HostResources) -> Command {
    let mut runsc = Command::new(Path::new(BASE).join("runsc/runsc"));
    runsc.stdin(Stdio::null());

    runsc.args([format!("--root={BASE}/state"), format!("--overlay2=root:dir={BASE}/overlay")]);
    // With directfs, gVisor's kernel would be root on the host and open the image's files itself.
    runsc.args([
        "--platform=systrap",
        "--network=sandbox",
        "--directfs=false",
        "--host-uds=create",
        "--cpu-num-from-quota",
    ]);
    runsc
        .arg("run")
        .arg("--bundle")
        .arg(&resources.folder)
        .arg("--pid-file")
        .arg(resources.folder.join(KERNEL_PID))
        .arg(&resources.id);
    runsc
}

/// The host's handle to a running gVisor sandbox.
pub struct Runsc {
    /// runsc's folder under /proc. Held open, it cannot come to mean another process.
    proc_dir: Arc<File>,
    folder: PathBuf,
    pub record: RunscRecord,
    pub disk_throttle: Option<DiskThrottle>,
    pub peak_memory: PeakMemory,
    _bursts: Option<AbortOnDropHandle<()>>,
}

impl Runsc {
    fn new(resources: &HostResources, record: RunscRecord) -> io::Result<Self> {
        let start_throttle = || DiskThrottle::start(resources, record.device, record.disk_rate);
        Ok(Self {
            proc_dir: Arc::new(File::open(format!("/proc/{}", record.pid))?),
            folder: resources.folder.clone(),
            record,
            disk_throttle: (resources.cgroup.version == CgroupVersion::V1).then(start_throttle),
            peak_memory: PeakMemory::watch(resources),
            _bursts: burst::watch(resources),
        })
    }

    /// Finds a runsc that an earlier daemon started. Its pid may have been reused since.
    pub fn find(resources: &HostResources, record: RunscRecord) -> io::Result<Self> {
        let runsc = Self::new(resources, record)?;
        if resources.cgroup.members().contains(&record.pid) {
            Ok(runsc)
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    fn in_base(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/root{BASE}/{name}", self.proc_dir.as_raw_fd()).into()
    }

    /// The path of the namespace that has the packet rules.
    pub fn network_namespace(&self) -> PathBuf {
        self.in_base("network")
    }

    pub fn disk_used_bytes(&self) -> impl Future<Output = io::Result<u64>> + use<> {
        let path = self.in_base("overlay");
        let proc_dir = Arc::clone(&self.proc_dir);
        blocking(move || {
            // The path leads through this descriptor.
            let _open = proc_dir;
            let disk = nix::sys::statvfs::statvfs(&path)?;
            Ok(disk.blocks().saturating_sub(disk.blocks_free()) * disk.fragment_size())
        })
    }

    pub async fn dial(&self) -> io::Result<UnixStream> {
        // gVisor's file server binds the socket on the sandbox's behalf, and it is root.
        PinnedSocket::open(&self.in_base("handover").join(AGENT_SOCKET), 0)?.connect().await
    }

    /// Finds gVisor's kernel among the sandbox's host processes. Use the pid only to inspect it, never to signal it.
    pub async fn kernel_among(&self, pids: impl Fn() -> Vec<u32>) -> io::Result<u32> {
        // runsc writes this file, where the sandbox cannot. The number is one of runsc's PID namespace.
        kernel_waits::until_created(&self.folder, KERNEL_PID).await?;
        let inner = tokio::fs::read_to_string(self.folder.join(KERNEL_PID)).await?;
        let own_depth = namespace_pids("self").len();
        let is_kernel =
            |pid: &u32| namespace_pids(pid).get(own_depth).is_some_and(|found| found == inner.trim());
        pids()
            .into_iter()
            .find(is_kernel)
            .ok_or_else(|| io::Error::other("gVisor's kernel is not in its cgroup"))
    }
}

/// A process's id in each PID namespace that it is in, from the outermost.
fn namespace_pids(process: impl std::fmt::Display) -> Vec<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    proc_field(&status, "NSpid").unwrap_or_default().split_whitespace().map(String::from).collect()
}
