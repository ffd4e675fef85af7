//! Where the host's connections arrive: on vsock in a microVM, on a Unix socket under gVisor.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use embercell_protocol::{AGENT_PORT, AGENT_SOCKET, Error, HANDOVER_FOLDER, RESET_SIGN};
use nix::mount::{MntFlags, umount2};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::UnixListener;
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::boot::Kernel;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

pub struct Connection {
    pub stream: Box<dyn Duplex>,
    pub errors: Errors,
}

/// A reset of the vsock device marks its sockets as failed, and wakes no reader.
pub struct Errors(Option<AsyncFd<OwnedFd>>);

impl Errors {
    #[allow(unsafe_code)]
    fn of(socket: &impl AsFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
        let copy = unsafe {
            AsyncFd::register_with_interest(socket.as_fd().try_clone_to_owned()?, Interest::ERROR)
        }?;
        Ok(Self(Some(copy)))
    }

    /// Cancels `work` at a vsock reset. The host cannot see a reset, so the agent reports it on the console.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Option<T> {
        let Some(socket) = &self.0 else { return work.await.ok() };
        tokio::select! {
            outcome = work => match outcome {
                Err(Error::Io(error)) if matches!(error.kind(), ErrorKind::NotConnected | ErrorKind::ConnectionReset) => {}
                outcome => return outcome.ok(),
            },
            _ = socket.ready(Interest::ERROR) => {}
        }
        let _ = nix::unistd::write(io::stdout(), RESET_SIGN.as_bytes());
        None
    }
}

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
                let (stream, _) =
                    listener.accept().await.ok().filter(|(_, peer)| peer.cid() == VMADDR_CID_HOST)?;
                Connection { errors: Errors::of(&stream).ok()?, stream: Box::new(stream) }
            }
            Self::Unix(listener) => {
                Connection { stream: Box::new(listener.accept().await.ok()?.0), errors: Errors(None) }
            }
        })
    }
}
