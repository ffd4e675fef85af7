//! Sets up, shares and closes the gateway's TCP sockets, on both the guest's side and the server's.

use std::io;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

/// The most unsent data that the kernel queues for a peer that does not read. Its default is megabytes for
/// each connection.
const MAX_QUEUED_BYTES: u32 = 128 << 10;
/// Keepalive probes end a connection whose peer has vanished. Otherwise it may idle for as long as its
/// sandbox lives.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Sets the socket's options. From here on, closing it sends a reset, so that no failure looks like a clean
/// end, not even the gateway's death.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_zero_linger()?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    SockRef::from(stream).set_tcp_notsent_lowat(MAX_QUEUED_BYTES)?;
    stream.set_nodelay(true)
}

pub fn disable_reset_on_close(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(None);
}

pub fn has_unread(stream: &TcpStream) -> bool {
    SockRef::from(stream).peek(&mut [MaybeUninit::uninit()]).is_ok_and(|length| length > 0)
}

/// Waits until all queued data has been sent. A reset would discard that data, which may be the only
/// explanation that the peer gets. The caller sets the deadline.
pub async fn until_sent(stream: &TcpStream) -> io::Result<()> {
    std::future::poll_fn(|context| poll_sent(stream, context)).await
}

fn poll_sent(stream: &TcpStream, context: &mut Context) -> Poll<io::Result<()>> {
    // With a low-water mark of 1, a socket is writable only when it has nothing left to send.
    SockRef::from(stream).set_tcp_notsent_lowat(1)?;
    let is_sent = || match poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(0),
    };
    poll_transfer(|| stream.poll_write_ready(context), || stream.try_io(Interest::WRITABLE, is_sent))
        .map_ok(drop)
}

/// Reads and writes through a shared reference, which tokio's own stream does not.
pub struct Shared<'a>(pub &'a TcpStream);

pub fn poll_transfer(
    mut is_ready: impl FnMut() -> Poll<io::Result<()>>,
    mut transfer: impl FnMut() -> io::Result<usize>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(is_ready())?;
        match transfer() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return Poll::Ready(outcome),
        }
    }
}

impl Shared<'_> {
    pub fn poll_read_some(&self, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<usize>> {
        poll_transfer(|| self.0.poll_read_ready(context), || self.0.try_read_buf(buffer))
    }
}

impl AsyncWrite for Shared<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        poll_transfer(|| self.0.poll_write_ready(context), || self.0.try_write_vectored(parts))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Waits for the queued data first. The FIN follows the last byte in any case, and after a shutdown the
    /// socket no longer shows when that byte has left.
    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(poll_sent(self.0, context))?;
        Poll::Ready(SockRef::from(self.0).shutdown(Shutdown::Write))
    }
}
