//! Accepts connections, and winds them down when the service stops.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::{Router, middleware};
use embercell_vmm_manager::config::Http;
use embercell_vmm_manager::task::{Parting, Service};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use super::front::Front;
use super::seat::Seat;
use super::{Problem, access_log};

/// The request line and the headers.
const MAX_HEAD_BYTES: usize = 128 << 10;
/// A reader may stall for this many times `idle_seconds`: a person may be paging through the output.
const READER_PATIENCE: u32 = 10;
/// Of the connections that are being told that there is no room. Any more are just closed.
const MAX_TURNED_AWAY: usize = 256;
const TURNING_AWAY: Duration = Duration::from_secs(5);
const LAST_RESPONSES: Duration = Duration::from_secs(3);
/// Closing on a caller who is still sending a body resets the connection, and loses the refusal that
/// it was sent. So the rest is read and thrown away, for this long at most.
const LINGER: Duration = Duration::from_secs(30);
/// Nothing signals that a descriptor has come free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop` resolves. Then it stops the service, and lets those who wait hear the outcome.
pub async fn serve(
    listener: TcpListener,
    tls: watch::Receiver<Option<TlsAcceptor>>,
    service: Arc<Service>,
    stop: impl Future<Output = Parting>,
) {
    let (http, closing) = (service.config().http, CancellationToken::new());
    let routes = Front::router(&service);
    let no_room = Router::new().fallback(async || {
        let detail = "the server has as many connections as it may (http.connections)";
        let problem = Problem::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_connections", detail);
        ([("connection", "close")], problem)
    });
    let no_room =
        no_room.layer(middleware::from_fn_with_state(Arc::clone(&service), access_log::note_exchange));
    let [room, porch] = [http.connections as usize, MAX_TURNED_AWAY].map(Semaphore::new).map(Arc::new);
    let accept = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let converse = |routes: &Router, place| {
                        converse(
                            stream,
                            tls.borrow().clone(),
                            routes.clone(),
                            http,
                            closing.clone(),
                            Seat(Arc::new(place)),
                        )
                    };
                    if let Ok(place) = Arc::clone(&room).try_acquire_owned() {
                        tokio::spawn(converse(&routes, place));
                    } else if let Ok(place) = Arc::clone(&porch).try_acquire_owned() {
                        tokio::spawn(timeout(TURNING_AWAY, converse(&no_room, place)));
                    }
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    };
    let parting = tokio::select! {
        never = accept => never,
        parting = stop => parting,
    };
    drop(listener);
    service.stop(parting).await;
    closing.cancel();
    let _ = timeout(LAST_RESPONSES, room.acquire_many(http.connections)).await;
    service.close().await;
}

/// A connection's failure is its caller's business, so there is no error to report.
async fn converse(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Router,
    http: Http,
    closing: CancellationToken,
    seat: Seat,
) -> Option<()> {
    let (peer, socket) = (stream.peer_addr().ok()?, SockRef::from(&stream));
    socket.set_tcp_nodelay(true).ok()?;
    // These end a connection whose peer has vanished, or takes nothing of what it is sent.
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60))).ok()?;
    socket.set_tcp_user_timeout(Some(http.idle() * READER_PATIENCE)).ok()?;
    let stream = match tls {
        None => Either::Left(stream),
        Some(tls) => Either::Right(timeout(http.idle(), tls.accept(stream)).await.ok()?.ok()?),
    };
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(http.idle()).max_buf_size(MAX_HEAD_BYTES);
    let routes = TowerToHyperService::new(routes);
    let lent = seat.clone();
    let with_peer = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(lent.clone());
        routes.call(request)
    });
    let mut connection = protocol.serve_connection(TokioIo::new(stream), with_peer).with_upgrades();
    let Some(outcome) = closing.run_until_cancelled(&mut connection).await else {
        Pin::new(&mut connection).graceful_shutdown();
        return connection.await.ok();
    };
    outcome.ok()?;
    let (mut stream, mut nowhere) = (connection.into_parts()?.io.into_inner(), tokio::io::sink());
    closing.run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere))).await.map(drop)
}
