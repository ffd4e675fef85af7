//! The sandbox's end of a connection. Every byte through it is counted, and limited to the sandbox's
//! bandwidth.

use std::io::{self, Read};
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use embercell_types::egress::destination::Destination;
use embercell_types::egress::ledger::Allowed;
use futures_util::FutureExt;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Sleep;
use tokio_util::sync::WaitForCancellationFuture;

use super::buffers::Buffers;
use super::sandbox::Sandbox;
use super::socket::Shared;

const SENT: usize = 0;
const RECEIVED: usize = 1;

pub struct Guest<'a> {
    pub stream: &'a TcpStream,
    pub buffers: &'a Buffers<'a>,
    sandbox: &'a Sandbox,
    destination: &'a Destination,
    /// Bytes that were read, counted and put back. The next read returns them first.
    unread: Bytes,
    pauses: [Option<Pin<Box<Sleep>>>; 2],
    finishing: Pin<Box<WaitForCancellationFuture<'a>>>,
    had_backlog: bool,
    /// The sandbox ended in the middle of sending.
    pub was_cut_short: bool,
}

impl<'a> Guest<'a> {
    pub fn new(
        stream: &'a TcpStream,
        buffers: &'a Buffers<'a>,
        sandbox: &'a Sandbox,
        destination: &'a Destination,
    ) -> Self {
        // Start paused if the sandbox is over its bandwidth limit, so that a new connection does not evade
        // it.
        let pauses = [SENT, RECEIVED].map(|_| pause(sandbox, 0));
        let finishing = Box::pin(sandbox.finishing.cancelled());
        Self {
            stream,
            buffers,
            sandbox,
            destination,
            unread: Bytes::new(),
            pauses,
            finishing,
            had_backlog: false,
            was_cut_short: false,
        }
    }

    pub fn put_back(&mut self, bytes: impl Into<Bytes>) {
        self.unread = bytes.into();
    }

    /// Resolves when the guest can no longer receive.
    pub fn gone(&self) -> impl Future<Output = ()> + use<'a> {
        self.sandbox.draining.run_until_cancelled(self.stream.ready(Interest::ERROR)).map(drop)
    }

    /// Reads what has already arrived straight from the kernel, once the guest is gone. Unless the guest had
    /// closed the connection, the data may be incomplete.
    fn read_remaining(&mut self, buffer: &mut ReadBuf) -> io::Result<usize> {
        let outcome = (&*SockRef::from(self.stream)).read(buffer.initialize_unfilled());
        self.was_cut_short =
            outcome.is_err() && (self.had_backlog || self.sandbox.was_asked_to_drain.load(Relaxed));
        self.had_backlog = true;
        outcome.inspect(|length| buffer.advance(*length)).map_err(|_| io::ErrorKind::ConnectionAborted.into())
    }

    fn poll_pause(&mut self, context: &mut Context, direction: usize) -> Poll<()> {
        self.pauses[direction].as_mut().map_or(Poll::Ready(()), |pause| pause.as_mut().poll(context))
    }

    fn charge(&mut self, direction: usize, length: usize) {
        let count =
            |row: &mut Allowed| *[&mut row.bytes_sent, &mut row.bytes_received][direction] += length as u64;
        self.sandbox.note(self.destination, count);
        self.buffers.note_passed(length);
        self.pauses[direction] = pause(self.sandbox, length);
    }
}

fn pause(sandbox: &Sandbox, bytes: usize) -> Option<Pin<Box<Sleep>>> {
    sandbox.bandwidth.take(bytes).map(|until| Box::pin(tokio::time::sleep_until(until)))
}

impl AsyncRead for Guest<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread.advance(length);
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_pause(context, SENT));
        let length = match self.finishing.as_mut().poll(context) {
            Poll::Ready(()) => self.read_remaining(buffer),
            Poll::Pending => ready!(Shared(self.stream).poll_read_some(context, buffer)),
        };
        Poll::Ready(length.map(|length| self.charge(SENT, length)))
    }
}

impl AsyncWrite for Guest<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_pause(context, RECEIVED));
        let length = ready!(Pin::new(&mut Shared(self.stream)).poll_write_vectored(context, parts));
        Poll::Ready(length.inspect(|length| self.charge(RECEIVED, *length)))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(SockRef::from(self.stream).shutdown(Shutdown::Write))
    }
}
