//! Starts the egress gateway: this same binary, with a user, a cgroup and an empty root of its own.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use embercell_egress::{gateway, wire};
use embercell_images::file_hash;
use embercell_policy::config::{Config, Egress, mib_to_bytes};
use embercell_sys::cgroup::Limits;
use embercell_sys::error::IoContext;
use embercell_sys::host;
use embercell_sys::threads::blocking;
use embercell_types::digest;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::boundary;
use super::console::Console;
use super::launch::{self, Mounts};
use super::monitor::Monitor;
use super::priority::Priority;
use super::processes::Processes;
use super::resources::HostAllocator;
use crate::network::Network;

/// The prefix of a gateway's machine id.
pub(super) const PREFIX: &str = "gateway-";
const LEAST_MEMORY_MIB: u32 = 256;

/// Dropping it kills the gateway.
pub struct GatewayProcess {
    processes: Processes,
    control: UnixStream,
    route: String,
    _child: Child,
}

/// A hash of the settings that decide how a gateway reaches the outside. Blocks, to read the CA file.
fn route_of(egress: &Egress) -> String {
    let roots = egress.ca_file.as_deref().map(|path| (path, file_hash::of_file(path).ok()));
    digest::of_bytes(serde_json::json!([egress.resolvers, egress.proxy, format!("{roots:?}")]).to_string())
}

impl GatewayProcess {
    pub async fn start(config: &Config, allocator: &Arc<HostAllocator>) -> io::Result<Self> {
        let limits = Limits {
            cpus: host::cpus().min(gateway::MAX_THREADS as u32),
            memory_bytes: mib_to_bytes((host::memory_mib() / 8).max(LEAST_MEMORY_MIB)),
            burst_bytes: None,
            threads: gateway::MAX_THREADS as u32 + 1,
        };
        let egress = config.egress.clone();
        let route = blocking(move || Ok(route_of(&egress))).await?;
        let allocator = Arc::clone(allocator);
        let resources = blocking(move || allocator.create_named(PREFIX, limits, Priority::high())).await?;
        let (console, output) = Console::open()?;
        let (mut control, input) = UnixStream::pair()?;
        let input = input.into_std()?;
        input.set_nonblocking(false)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("embercell").arg(gateway::COMMAND).stdin(OwnedFd::from(input));
        // Not from a blocking thread. The kernel kills the gateway when its parent thread ends, as those do.
        let child = launch::spawn(command, &resources, None, Mounts::default(), output)?;
        let pid = child.id().ok_or_else(|| io::Error::other("the gateway is gone"))?;

        let egress = &config.egress;
        let settings = wire::Settings {
            uid: resources.uid,
            root: resources.folder.clone(),
            memory_bytes: limits.memory_bytes,
            resolvers: egress.resolvers.clone(),
            proxy: egress.proxy.clone(),
            ca_file: egress.ca_file.clone(),
        };
        let start_timeout = config.start_timeout();
        let processes = Processes { resources, console, start_timeout };
        processes.within_deadline(wire::send(&mut control, &settings)).await?;
        processes.until_printed(wire::READY_LINE).await.doing("start the gateway")?;
        boundary::check(&processes.resources, pid, &[boundary::ROOT])?;
        Ok(Self { processes, control, route, _child: child })
    }

    /// Whether a gateway that started now would have the same resolvers, proxy and root certificates. Reads the CA
    /// file.
    pub fn suits(&self, config: &Config) -> bool {
        self.route == route_of(&config.egress)
    }

    /// Gives it a sandbox's sockets, and returns the channel on which to say what they may reach.
    pub async fn attach(&self, network: &Network) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let [tcp, udp] = network.sockets();
        self.processes.within_deadline(wire::hand_over(&self.control, [theirs.as_fd(), tcp, udp])).await?;
        Ok(ours)
    }

    /// The gateway never writes to its standard input, so the socket is readable only once it has closed.
    pub fn is_alive(&self) -> bool {
        let peeked = socket2::SockRef::from(&self.control).peek(&mut [std::mem::MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    pub fn monitor(&self) -> Monitor {
        self.processes.monitor()
    }

    pub async fn death(&self) -> io::Error {
        self.processes.death().await
    }

    pub fn kill(&self) -> io::Result<()> {
        self.processes.resources.cgroup.kill()
    }
}
