//! gVisor sandboxes. Each is a fresh `runsc run`, with the same agent and image as a microVM.
//!
//! In runsc's own mount namespace, [`BASE`] is the sandbox's disk, and holds all that runsc touches:
//!
//! ```text
//! runsc/      the release, where the user `nobody` can run it
//! root/       the image's tree, read-only
//! overlay/    the file that takes the sandbox's writes, so the disk's size bounds them
//! handover/   the agent and its socket
//! dev/        over the image's /dev, so that runsc makes its mount points here and not in the image
//! state/      runsc's own records
//! network     the namespace with the packet rules, which this keeps alive if the daemon dies
//! ```

mod governor;
mod loop_device;
mod spec;

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use embercell_egress::rules::Ceiling;
use embercell_images::error::Doing;
use embercell_images::shelf::Shelf;
use embercell_images::{Image, digest};
use embercell_protocol::{AGENT_SOCKET, READY_LINE};
use nix::sched::{CloneFlags, unshare};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

pub use self::governor::Governor;
use self::loop_device::LoopDevice;
use super::cgroup::Limits;
use super::console::Console;
use super::launch::{self, Mounts};
use super::machine::{self, Machine, Processes};
use super::site::Site;
use super::socket::PinnedSocket;
use super::{Sites, ext4};
use crate::assets::gvisor::Release;
use crate::config::{Config, mib_to_bytes};
use crate::events;
use crate::host::{CgroupVersion, proc_field};
use crate::network::{Device, Network};
use crate::policy::Profile;
use crate::util::{blocking, on_own_thread};

/// Empty on the host. It is short, because a socket's address is, and has no `:` for runsc to split at.
const BASE: &str = "/run/embercell-gvisor";
const AGENT: &str = "agent";
const KERNEL_PID: &str = "kernel.pid";

/// gVisor's kernel, its file server and runsc itself.
const OVERHEAD_MIB: u32 = 64;
/// On the host, gVisor spends several threads on each process of the guest, and more of its own.
const THREADS_PER_PROCESS: u32 = 8;
const OVERHEAD_THREADS: u32 = 512;

#[derive(Clone)]
pub struct Gvisor {
    release: Release,
    allow_outdated: bool,
    agent: PathBuf,
    ceiling: Arc<Ceiling>,
    sites: Arc<Sites>,
    start_timeout: Duration,
}

impl Gvisor {
    pub fn open(config: &Config, agent: &[u8], sites: Arc<Sites>) -> io::Result<Self> {
        let release = Release::require(&config.assets_dir)?;
        fs::create_dir_all(BASE).at("make", BASE.as_ref())?;
        Ok(Self {
            release,
            allow_outdated: config.allow_outdated_runtime,
            agent: shelve_agent(&config.state_dir, agent)?,
            ceiling: Arc::new(config.egress.ceiling()),
            sites,
            start_timeout: Duration::from_secs(config.start_timeout_seconds.into()),
        })
    }

    pub async fn start(&self, profile: &Profile, image: &Image) -> io::Result<Machine> {
        // For each sandbox, because a release grows old while the daemon runs.
        self.release.check_for(profile.tier(), self.allow_outdated).map_err(io::Error::other)?;
        let (console, console_input) = Console::open()?;
        let (this, owned_profile, tree) = (self.clone(), profile.clone(), image.tree());
        let (site, network, runsc, disk) =
            blocking(move || this.launch(&owned_profile, &tree, console_input)).await?;

        let governor = (site.cgroup.version == CgroupVersion::V1)
            .then(|| Governor::start(site.cgroup.clone(), disk, profile.disk_rate()));
        let pid = runsc.id().ok_or_else(|| io::Error::other("runsc is gone"))?;
        let guest = Guest {
            socket: format!("/proc/{pid}/root{BASE}/handover/{AGENT_SOCKET}").into(),
            folder: site.folder.clone(),
            _runsc: runsc,
            governor,
        };
        let processes = Processes { site, console, start_timeout: self.start_timeout };
        processes.until_printed(READY_LINE).await.doing("start gVisor")?;
        Ok(Machine { guest: machine::Guest::Gvisor(Box::new(guest)), processes, network: Arc::new(network) })
    }

    /// Also returns the disk's device number.
    fn launch(
        &self,
        profile: &Profile,
        tree: &Path,
        console: OwnedFd,
    ) -> io::Result<(Site, Network, Child, u64)> {
        let size = profile.size();
        let site = self.sites.create(Limits {
            cpus: size.cpus,
            memory_bytes: mib_to_bytes(size.memory_mib + OVERHEAD_MIB),
            threads: profile.max_processes() * THREADS_PER_PROCESS + OVERHEAD_THREADS,
        })?;
        fs::write(site.folder.join("config.json"), spec::render(&site, size).to_string())
            .at("write in", &site.folder)?;
        // Mounted while it is empty. The sandbox never sees the device, only one file on it.
        let backing = site.folder.join("disk.ext4");
        ext4::format(&backing, mib_to_bytes(size.disk_mib))?;
        let disk = LoopDevice::attach(&backing)?;
        if site.cgroup.version == CgroupVersion::V2 {
            site.cgroup.limit_disk(disk.number, profile.disk_rate())?;
        }

        let (base, mut mounts) = (Path::new(BASE), Mounts::default());
        mounts.ext4(&disk.path, base)?;
        for folder in ["runsc", "root", "overlay", "handover", "dev", "state"] {
            mounts.make_folder(&base.join(folder))?;
        }
        mounts.make_file(&base.join("handover").join(AGENT))?;
        mounts.bind(&self.agent, &base.join("handover").join(AGENT), false)?;
        mounts.bind(&self.release.folder(), &base.join("runsc"), false)?;
        mounts.bind(tree, &base.join("root"), false)?;
        mounts.bind(&base.join("dev"), &base.join("root/dev"), true)?;

        let network = Network::create(Device::Veth, &self.ceiling)?;
        mounts.make_file(&base.join("network"))?;
        mounts.bind(
            format!("/proc/self/fd/{}", network.namespace().as_raw_fd()).as_ref(),
            &base.join("network"),
            true,
        )?;
        mounts.virtual_files(c"proc", "/proc".as_ref())?;
        // runsc 20240729 takes a file in here for a sign of the host's network. Newer kernels show it everywhere.
        mounts.virtual_files(c"tmpfs", "/proc/sys/net/core".as_ref())?;

        let mut runsc = Command::new(base.join("runsc/runsc"));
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
            .arg(&site.folder)
            .arg("--pid-file")
            .arg(site.folder.join(KERNEL_PID))
            .arg(&site.id);
        // On the systrap platform, runsc would leave its kernel among the host's processes.
        let executor = tokio::runtime::Handle::current();
        let runsc = on_own_thread(|| {
            let _entered = executor.enter();
            unshare(CloneFlags::CLONE_NEWPID).doing("make a PID namespace")?;
            launch::spawn(runsc, &site, Some(network.runtime_namespace()), mounts, console)
        })?;
        Ok((site, network, runsc, disk.number))
    }
}

/// The agent as a file. An entry never changes, so a sandbox keeps its agent through an upgrade.
fn shelve_agent(state_dir: &Path, agent: &[u8]) -> io::Result<PathBuf> {
    let (shelf, name) = (Shelf::new(state_dir.join("agents")), digest::of_bytes(agent));
    if let Some(entry) = shelf.get::<String>(&name)? {
        return Ok(entry.folder.join(AGENT));
    }
    let staging = shelf.stage()?;
    fs::write(staging.path().join(AGENT), agent).at("write in", staging.path())?;
    fs::set_permissions(staging.path().join(AGENT), Permissions::from_mode(0o555))?;
    Ok(staging.publish(&name, &name)?.folder.join(AGENT))
}

pub struct Guest {
    socket: PathBuf,
    folder: PathBuf,
    /// Never awaited, so the pid in `socket` cannot come to mean another process.
    _runsc: Child,
    pub governor: Option<Governor>,
}

impl Guest {
    pub async fn dial(&self) -> io::Result<UnixStream> {
        // gVisor's file server binds the socket on the sandbox's behalf, and it is root.
        PinnedSocket::open(&self.socket, 0)?.connect().await
    }

    /// Which of the sandbox's processes on the host is gVisor's kernel. Only to look at, never to signal.
    pub async fn kernel_among(&self, pids: impl Fn() -> Vec<u32>) -> io::Result<u32> {
        // runsc writes this file, where the sandbox cannot. The number is one of runsc's PID namespace.
        events::until_created(&self.folder, KERNEL_PID).await?;
        let inner = fs::read_to_string(self.folder.join(KERNEL_PID))?;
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
