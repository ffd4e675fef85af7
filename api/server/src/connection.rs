//! One connection, from a caller or another node. Its errors concern only the peer, so none is logged.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use axum::response::Response;
use embercell_policy::config::Http;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// The request line and the headers.
const MAX_HEAD_BYTES: usize = 128 << 10;
/// A reader may stall for this many times `idle_seconds`: a person may be paging through the output.
const READER_IDLE_FACTOR: u32 = 10;
/// Closing on a caller who is still sending a body resets the connection, and loses the refusal that
/// it was sent. So the rest is read and thrown away, for this long at most.
const LINGER: Duration = Duration::from_secs(30);
/// Nothing signals that a descriptor has come free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(ACCEPT_RETRY).await;
    }
}

/// Returns the peer's address.
pub fn tune(stream: &TcpStream, http: Http) -> Option<SocketAddr> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true).ok()?;
    // These end a connection whose peer has vanished, or takes nothing of what it is sent.
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60))).ok()?;
    socket.set_tcp_user_timeout(Some(http.idle() * READER_IDLE_FACTOR)).ok()?;
    stream.peer_addr().ok()
}

pub async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl hyper::service::Service<hyper::Request<Incoming>, Response = Response, Error = Infallible>,
    idle: Duration,
    closing: CancellationToken,
) -> Option<()> {
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(idle).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = protocol.serve_connection(TokioIo::new(stream), answer).with_upgrades();
    let Some(outcome) = closing.run_until_cancelled(&mut connection).await else {
        Pin::new(&mut connection).graceful_shutdown();
        return connection.await.ok();
    };
    outcome.ok()?;
    let hyper::server::conn::http1::Parts { io, service: _holds_permit, .. } = connection.into_parts()?;
    let mut stream = io.into_inner();
    let mut nowhere = tokio::io::sink();
    closing.run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere))).await.map(drop)
}
