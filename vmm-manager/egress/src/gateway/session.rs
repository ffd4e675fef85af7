//! Serves one sandbox, for as long as the daemon keeps its channel open.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use embercell_types::egress::destination::Destination;
use embercell_types::egress::ledger::Reason;
use embercell_types::egress::limits::Limits;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream, UdpSocket, UnixStream};
use tokio::task::JoinSet;

use super::bucket::Bucket;
use super::buffers::CONNECTION_BYTES;
use super::memory::{Budget, Share};
use super::sandbox::Sandbox;
use super::upstream::Upstream;
use super::{connection, dns, socket};
use crate::wire::{self, ControlMessage, Report};

/// The most queued connections to accept at the end. This exceeds a listener's backlog, so only a guest that
/// is still connecting could reach it.
const MAX_WAITING: usize = 4096;

pub async fn serve(
    [channel, tcp, udp]: [OwnedFd; 3],
    outside: Arc<Upstream>,
    budget: Arc<Budget>,
) -> io::Result<()> {
    let (mut messages, mut reports) = wire::open_channel(UnixStream::from_std(channel.into())?);
    let tcp = TcpListener::from_std(tcp.into())?;
    let udp = UdpSocket::from_std(udp.into())?;
    let ControlMessage::Begin { policy, limits, addresses } = messages.receive().await? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let memory = budget.share_for(&policy.tenant);
    let sandbox = Arc::new(Sandbox::new(policy, &limits, addresses));
    let mut connections =
        Connections { sandbox: Arc::clone(&sandbox), outside, limits, memory, open: JoinSet::new() };
    {
        let mut serving =
            pin!(async { tokio::try_join!(connections.accept(&tcp), dns::serve_udp(&udp, &sandbox)) });
        let mut ticks = tokio::time::interval(wire::REPORT_EVERY);
        loop {
            tokio::select! {
                message = messages.receive() => match message? {
                    ControlMessage::Replace(policy) => drop(sandbox.policy.send_replace(Arc::new(policy))),
                    ControlMessage::Drain => {
                        sandbox.was_asked_to_drain.store(true, Relaxed);
                        sandbox.draining.cancel();
                    }
                    _ => break,
                },
                outcome = &mut serving => return outcome.map(drop),
                _ = ticks.tick() => wire::send(&mut reports, &sandbox.take_report()).await?,
                () = sandbox.report_due.notified() => wire::send(&mut reports, &sandbox.take_report()).await?,
            }
        }
    }
    dns::drain(&udp, &sandbox);
    sandbox.finishing.cancel();
    connections.finish_all(&tcp).await;
    wire::send(&mut reports, &Report { is_last: true, ..sandbox.take_report() }).await
}

/// A sandbox's open connections. Dropping this resets them all.
struct Connections {
    sandbox: Arc<Sandbox>,
    outside: Arc<Upstream>,
    limits: Limits,
    memory: Arc<Share>,
    open: JoinSet<()>,
}

impl Connections {
    async fn accept(&mut self, listener: &TcpListener) -> io::Result<()> {
        let draining = self.sandbox.draining.clone();
        draining.run_until_cancelled(self.accept_rate_limited(listener)).await.transpose()?;
        self.finish_all(listener).await;
        self.sandbox.note_drained();
        std::future::pending().await
    }

    async fn accept_rate_limited(&mut self, listener: &TcpListener) -> io::Result<()> {
        let pace = Bucket::new(self.limits.connections_per_second.into());
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.take(stream),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
            pace.acquire(1).await;
        }
    }

    fn take(&mut self, stream: TcpStream) {
        // TPROXY does not translate addresses, so the socket's local address is the one that the guest
        // connected to.
        let (Ok(SocketAddr::V4(target)), Ok(())) = (stream.local_addr(), socket::prepare(&stream)) else {
            return;
        };
        let destination = Destination { host: self.sandbox.host_at(*target.ip()), port: target.port() };
        while self.open.try_join_next().is_some() {}
        let is_within_limit = self.open.len() < self.limits.connections as usize;
        let Some(reservation) = self.memory.reserve(CONNECTION_BYTES).filter(|_| is_within_limit) else {
            return self.sandbox.refuse(&destination, Reason::ConnectionLimit);
        };
        self.open.spawn(connection::serve(
            stream,
            destination,
            reservation,
            Arc::clone(&self.sandbox),
            Arc::clone(&self.outside),
        ));
    }

    /// Accepts the connections that are still queued, and returns once every connection has ended.
    async fn finish_all(&mut self, listener: &TcpListener) {
        // Accept straight from the kernel, because tokio's reactor may not have seen the connections yet.
        for (socket, _) in std::iter::from_fn(|| SockRef::from(listener).accept().ok()).take(MAX_WAITING) {
            if let Ok(stream) = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket.into()))
            {
                self.take(stream);
            }
        }
        while self.open.join_next().await.is_some() {}
    }
}
