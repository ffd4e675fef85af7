//! Where the host's connections arrive: on vsock in a microVM, on a Unix socket under gVisor.

use std::io;
use std::path::Path;

use embercell_protocol::{AGENT_PORT, AGENT_SOCKET, HANDOVER_FOLDER};
use nix::mount::{MntFlags, umount2};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixListener;
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::boot::Kernel;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

pub type Connection = Box<dyn Duplex>;

pub enum Listener {
    Vsock(VsockListener),
    Unix(UnixListener),
}

impl Listener {
    pub fn open(kernel: Kernel) -> io::Result<Self> {
        if kernel == Kernel::Linux {
            return VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, AGENT_PORT)).map(Self::Vsock);
        }
        let listener = UnixListener::bind(Path::new(HANDOVER_FOLDER).join(AGENT_SOCKET))?;
        umount2(HANDOVER_FOLDER, MntFlags::MNT_DETACH)?;
        std::fs::remove_dir(HANDOVER_FOLDER)?;
        Ok(Self::Unix(listener))
    }

    pub async fn accept(&self) -> Option<Connection> {
        Some(match self {
            Self::Vsock(listener) => {
                Box::new(listener.accept().await.ok().filter(|(_, peer)| peer.cid() == VMADDR_CID_HOST)?.0)
            }
            Self::Unix(listener) => Box::new(listener.accept().await.ok()?.0),
        })
    }
}
