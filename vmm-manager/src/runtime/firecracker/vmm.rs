//! One Firecracker process.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use embercell_images::error::Doing;
use embercell_protocol::AGENT_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::api::Api;
use super::jail::{self, Jail};
use super::{Parts, names};
use crate::config::mib_to_bytes;
use crate::events;
use crate::network::{Device, Network};
use crate::record::Size;
use crate::runtime::cgroup::Limits;
use crate::runtime::console::Console;
use crate::runtime::machine::{self, Machine, Processes};
use crate::runtime::socket::PinnedSocket;
use crate::util::blocking;

/// The VMM's own memory, and room for the host to cache the guest's disk.
const OVERHEAD_MIB: u32 = 96;
/// The VMM's main and API threads, and those that KVM adds.
const OVERHEAD_THREADS: u32 = 16;

pub(super) struct Vmm {
    pub processes: Processes,
    pub api: Api,
    network: Arc<Network>,
}

impl Vmm {
    /// Starts a VMM with no guest, in a jail that `furnish` fills first.
    pub async fn launch(
        parts: &Arc<Parts>,
        size: Size,
        furnish: impl FnOnce(&mut Jail) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let (console, console_input) = Console::open()?;
        let (start_timeout, parts) = (parts.start_timeout, Arc::clone(parts));
        let (site, network, mut jailer) = blocking(move || {
            let page_tables = size.memory_mib / 128;
            let site = parts.sites.create(Limits {
                cpus: size.cpus,
                memory_bytes: mib_to_bytes(size.memory_mib + page_tables + OVERHEAD_MIB),
                threads: size.cpus + OVERHEAD_THREADS,
            })?;
            let network = Network::create(Device::Tap { owner: site.uid }, &parts.ceiling)?;
            let mut jail = Jail::new(&site)?;
            furnish(&mut jail)?;
            let largest_file = mib_to_bytes(size.disk_mib.max(size.memory_mib));
            let jailer = jail.spawn(&parts.release, &network, largest_file, console_input)?;
            Ok((site, Arc::new(network), jailer))
        })
        .await?;

        let (root, uid) = (jail::root_of(&site), site.uid);
        let processes = Processes { site, console, start_timeout };
        let connect = async {
            // By the time that the jailer has gone, the socket is often there and needs no watch.
            jailer.wait().await?;
            events::until_created(&root, names::API_SOCKET).await?;
            Api::connect(&root.join(names::API_SOCKET), uid).await
        };
        let api = processes.within_deadline(connect).await.doing("start Firecracker")?;
        Ok(Self { processes, api, network })
    }

    /// For once its guest runs.
    pub fn into_machine(self) -> Machine {
        let site = &self.processes.site;
        let guest = Guest { vsock: jail::root_of(site).join(names::VSOCK), uid: site.uid };
        Machine {
            guest: machine::Guest::Firecracker(guest),
            processes: self.processes,
            network: self.network,
        }
    }
}

pub struct Guest {
    vsock: PathBuf,
    uid: u32,
}

impl Guest {
    pub async fn dial(&self) -> io::Result<UnixStream> {
        let mut stream = PinnedSocket::open(&self.vsock, self.uid)?.connect().await?;
        stream.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
        // The answer is "OK", a port number and a newline. The agent's own bytes come right behind it.
        for _ in 0.."OK 4294967295\n".len() {
            if stream.read_u8().await? == b'\n' {
                return Ok(stream);
            }
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "the VMM's answer to CONNECT is too long"))
    }
}
