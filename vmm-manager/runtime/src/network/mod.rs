//! A sandbox's network namespace: one device, the packet rules, the gateway's sockets, and no uplink.
//!
//! ```text
//! Firecracker   guest ── tap ─┐
//!                             ├─ rules ── sockets ┄┄ gateway, in the host's namespace
//! gVisor        runsc ── veth ┘
//! ```
//!
//! It has no name and no mount on the host, so it goes when its sandbox and its last descriptor do.

mod devices;
mod rules;

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use embercell_protocol::network::{DNS_PORT, GATEWAY};
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::kernel_waits;
use embercell_sys::threads::on_own_thread;
use embercell_types::egress::rules::Ceiling;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use self::devices::Peer;
use self::rules::Ruleset;

pub use self::devices::{GUEST_MAC, TAP};
pub use self::rules::{Rejected, Rejections};

/// Where the rules hand TCP over. A connection that is addressed to it is rejected.
const RELAY_PORT: u16 = 1;
/// Connections that wait to be accepted are charged to no cgroup. This and the buffer size keep them to 32 MiB.
const BACKLOG: i32 = 256;
/// The guest is microseconds away, so a small window is as fast as a large one.
const RECEIVE_BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub enum Device {
    /// For a VMM that runs as this user, in the same namespace.
    Tap { owner: u32 },
    /// Its other end is in a second namespace, for the runtime alone.
    Veth,
}

pub struct Network {
    namespace: File,
    /// The runtime's own namespace, with a veth only.
    inner: Option<File>,
    ruleset: Ruleset,
    tcp: Socket,
    udp: Socket,
}

impl Network {
    /// Blocks. The rules are in place before the device exists.
    pub fn create(device: Device, ceiling: &Ceiling) -> io::Result<Self> {
        let host_addresses = host_addresses().doing("list the host's addresses")?;
        on_own_thread(|| {
            let executor = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
            executor.block_on(async {
                let mut namespace = enter_new_namespace()?;
                let mut inner = None;
                let far_end = match device {
                    Device::Tap { owner } => Peer::Vmm { owner },
                    Device::Veth => {
                        let netlink = devices::connect()?;
                        let first = std::mem::replace(&mut namespace, enter_new_namespace()?);
                        Peer::Namespace(inner.insert(first), netlink)
                    }
                };
                // Otherwise only the first few rejected packets in each second would get an ICMP error.
                fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0")?;
                let ruleset = Ruleset::load(ceiling, host_addresses, RELAY_PORT)
                    .doing("load the nftables rules, which need the modules nf_tables, nft_tproxy and nft_reject_ipv4")?;
                devices::add(far_end).await.doing("make a network device, which needs the module tun or veth")?;
                let (tcp, udp) = listen().doing("open the gateway's sockets")?;
                Ok(Self { namespace, inner, ruleset, tcp, udp })
            })
        })
    }

    /// Blocks. Opens the sockets again in a namespace that an earlier daemon made.
    pub fn rejoin(namespace: File, ceiling: &Ceiling) -> io::Result<Self> {
        let host_addresses = host_addresses().doing("list the host's addresses")?;
        on_own_thread(|| {
            setns(&namespace, CloneFlags::CLONE_NEWNET).doing("enter the sandbox's network namespace")?;
            let ruleset = Ruleset::open(ceiling, host_addresses)?;
            let (tcp, udp) = listen().doing("open the gateway's sockets")?;
            Ok(Self { namespace, inner: None, ruleset, tcp, udp })
        })
    }

    /// The namespace's inode. No other namespace has it while this one lives.
    pub fn inode(&self) -> io::Result<u64> {
        Ok(self.namespace.metadata()?.ino())
    }

    /// The namespace that has the packet rules.
    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    /// The namespace that the runtime joins.
    pub fn runtime_namespace(&self) -> BorrowedFd<'_> {
        self.inner.as_ref().unwrap_or(&self.namespace).as_fd()
    }

    /// The TCP socket, and the UDP socket for DNS. The daemon owns them, so traffic waits there while no gateway
    /// runs.
    pub fn sockets(&self) -> [BorrowedFd<'_>; 2] {
        [self.tcp.as_fd(), self.udp.as_fd()]
    }

    pub fn has_traffic(&self) -> bool {
        poll(&mut self.sockets().map(|socket| PollFd::new(socket, PollFlags::POLLIN)), PollTimeout::ZERO)
            != Ok(0)
    }

    pub async fn until_traffic(&self) -> io::Result<()> {
        tokio::select! {
            outcome = kernel_waits::until_readable(&self.tcp) => outcome,
            outcome = kernel_waits::until_readable(&self.udp) => outcome,
        }
    }

    /// Resets the connections that wait, and drops the queries.
    pub fn turn_away_traffic(&self) {
        let _ =
            (0..BACKLOG).try_for_each(|_| self.tcp.accept()?.0.set_linger(Some(std::time::Duration::ZERO)));
        let _ = (0..BACKLOG).try_for_each(|_| self.udp.recv(&mut []).map(drop));
    }

    pub fn rejections(&self) -> io::Result<Rejections> {
        self.ruleset.rejections()
    }
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.runtime_namespace()
    }
}

/// For the benchmark's baseline. Nothing passes a tap that is down.
pub fn namespace_with_dead_tap(owner: u32) -> io::Result<File> {
    on_own_thread(|| enter_new_namespace().and_then(|namespace| devices::add_tap(owner).map(|()| namespace)))
}

/// The host's own addresses. A namespace's rules block those that the host had when the namespace was made.
pub fn host_addresses() -> nix::Result<Vec<Ipv4Addr>> {
    Ok(nix::ifaddrs::getifaddrs()?
        .filter_map(|device| Some(device.address?.as_sockaddr_in()?.ip()))
        .collect())
}

/// Moves the calling thread. Sysctls under `net` are the namespace's own.
fn enter_new_namespace() -> io::Result<File> {
    unshare(CloneFlags::CLONE_NEWNET).doing("make a network namespace")?;
    unless_missing(fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"))?;
    File::open("/proc/thread-self/ns/net")
}

fn listen() -> io::Result<(Socket, Socket)> {
    let tcp = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    tcp.set_ip_transparent_v4(true)?;
    // An earlier daemon's connections may linger.
    tcp.set_reuse_address(true)?;
    setsockopt(&tcp, sockopt::RcvBufForce, &RECEIVE_BUFFER_BYTES)?;
    tcp.bind(&SocketAddr::from((GATEWAY, RELAY_PORT)).into())?;
    tcp.listen(BACKLOG)?;
    let udp = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
    udp.set_ip_transparent_v4(true)?;
    setsockopt(&udp, sockopt::Ipv4PacketInfo, &true)?;
    udp.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, DNS_PORT)).into())?;
    Ok((tcp, udp))
}
