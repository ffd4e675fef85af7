//! Moves a download from the server's socket to the guest's inside the kernel, which saves two copies.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use embercell_types::egress::destination::Destination;
use nix::fcntl::{SpliceFFlags, splice};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::buffers::Buffers;
use super::sandbox::Sandbox;

/// The most that one `splice` moves, though the pipe may take less. A pipe holds references to the kernel's
/// pages, not copies.
const STEP_BYTES: u32 = 1 << 20;
/// Once a guest has received this much, it is clearly reading, and may have [`STEP_BYTES`] queued. That wakes
/// the gateway less often.
const FLOWING_BYTES: u64 = 8 << 20;

/// The sockets to splice between. Use this only for bytes that need no decrypting or masking.
#[derive(Clone, Copy)]
pub struct Splice<'a> {
    pub server: &'a TcpStream,
    pub guest: &'a TcpStream,
    pub buffers: &'a Buffers<'a>,
    pub sandbox: &'a Sandbox,
    pub destination: &'a Destination,
}

impl Splice<'_> {
    /// Forwards up to `most` bytes, fewer only if the server closes, and returns how many. Any other reader
    /// of the server must have an empty buffer.
    pub async fn pass(self, most: u64) -> io::Result<u64> {
        let (pipe_reader, pipe_writer) = io::pipe()?;
        let mut passed = 0;
        let step = |from: BorrowedFd, to: BorrowedFd, length| {
            Ok(splice(from, None, to, None, length, SpliceFFlags::SPLICE_F_NONBLOCK)?)
        };
        while passed < most {
            let wanted = (most - passed).min(STEP_BYTES.into()) as usize;
            let read = || self.buffers.receive(|| step(self.server.as_fd(), pipe_writer.as_fd(), wanted));
            let mut held = self.server.async_io(Interest::READABLE, read).await?;
            if held == 0 {
                break;
            }
            if passed < FLOWING_BYTES && passed + held as u64 >= FLOWING_BYTES {
                SockRef::from(self.guest).set_tcp_notsent_lowat(STEP_BYTES)?;
            }
            passed += held as u64;
            self.buffers.note_passed(held);
            while held > 0 {
                let sent = self
                    .guest
                    .async_io(Interest::WRITABLE, || step(pipe_reader.as_fd(), self.guest.as_fd(), held))
                    .await;
                let sent = sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
                held -= sent;
                self.sandbox.note(self.destination, |row| row.bytes_received += sent as u64);
                self.sandbox.bandwidth.acquire(sent).await;
            }
        }
        Ok(passed)
    }
}
