//! How the gateway's TCP connections begin and end, on either side.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::net::TcpStream;

/// What the kernel holds for a peer that does not read. Its default is megabytes for each connection.
const MAX_QUEUED_BYTES: u32 = 128 << 10;
/// A connection may idle for as long as its sandbox lives, but not outlast a peer that has vanished.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// From here on, closing resets the connection. So no failure, not even the gateway's death, looks like an end.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_zero_linger()?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    SockRef::from(stream).set_tcp_notsent_lowat(MAX_QUEUED_BYTES)?;
    stream.set_nodelay(true)
}

pub fn close_gently(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(None);
}

/// A reset discards what has not gone out, which may be all that explains it. The caller sets the deadline.
pub async fn until_sent(stream: &TcpStream) -> io::Result<()> {
    // With this mark, a socket is writable only when it has nothing left to send.
    SockRef::from(stream).set_tcp_notsent_lowat(1)?;
    let is_sent = || match poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO)? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    };
    stream.async_io(Interest::WRITABLE, is_sent).await
}
