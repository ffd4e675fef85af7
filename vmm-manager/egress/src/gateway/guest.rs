//! The sandbox's end of a connection. Every byte through it is counted, and held to the sandbox's rate.

use std::io;
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Sleep;

use super::sandbox::Sandbox;
use crate::destination::Destination;
use crate::ledger::Allowed;

/// What the kernel holds for a peer that does not read. Its default is megabytes for each connection.
pub const MAX_QUEUED_BYTES: u32 = 256 << 10;

/// From here on, closing resets the connection. So no failure, not even the gateway's death, looks like an end.
pub fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_zero_linger()?;
    SockRef::from(stream).set_tcp_notsent_lowat(MAX_QUEUED_BYTES)?;
    stream.set_nodelay(true)
}

pub fn close_gently(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(None);
}

pub struct Guest {
    stream: Arc<TcpStream>,
    sandbox: Arc<Sandbox>,
    destination: Destination,
    /// Read and counted already, and to be read again.
    unread: Bytes,
    pauses: [Option<Pin<Box<Sleep>>>; 2],
}

const SENT: usize = 0;
const RECEIVED: usize = 1;

impl Guest {
    pub fn new(stream: Arc<TcpStream>, sandbox: Arc<Sandbox>, destination: Destination) -> Self {
        // A fresh connection is no way out of a debt.
        let pauses = [SENT, RECEIVED].map(|_| pause(&sandbox, 0));
        Self { stream, sandbox, destination, unread: Bytes::new(), pauses }
    }

    pub fn put_back(&mut self, bytes: impl Into<Bytes>) {
        self.unread = bytes.into();
    }

    fn poll_transfer(
        &mut self,
        context: &mut Context,
        direction: usize,
        mut transfer: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if let Some(pause) = &mut self.pauses[direction] {
            ready!(pause.as_mut().poll(context));
        }
        let length = loop {
            ready!(match direction {
                SENT => self.stream.poll_read_ready(context),
                _ => self.stream.poll_write_ready(context),
            })?;
            match transfer(&self.stream) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => break outcome?,
            }
        };
        let count =
            |row: &mut Allowed| *[&mut row.bytes_sent, &mut row.bytes_received][direction] += length as u64;
        self.sandbox.note(&self.destination, count);
        self.pauses[direction] = pause(&self.sandbox, length);
        Poll::Ready(Ok(length))
    }
}

fn pause(sandbox: &Sandbox, bytes: usize) -> Option<Pin<Box<Sleep>>> {
    sandbox.bandwidth.take(bytes).map(|until| Box::pin(tokio::time::sleep_until(until)))
}

impl AsyncRead for Guest {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return self.poll_transfer(context, SENT, |stream| stream.try_read_buf(buffer)).map_ok(drop);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Guest {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_transfer(context, RECEIVED, |stream| stream.try_write(bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(context, RECEIVED, |stream| stream.try_write_vectored(parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        close_gently(&self.stream);
        Poll::Ready(SockRef::from(&*self.stream).shutdown(Shutdown::Write))
    }
}
