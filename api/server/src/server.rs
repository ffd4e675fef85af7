//! Accepts connections, and winds them down when the service stops.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::{Router, middleware};
use embercell_policy::config::Http;
use embercell_vmm_manager::task::{Service, ShutdownMode};
use hyper::service::{Service as _, service_fn};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::connection::{accept, converse, tune};
use crate::front::Front;
use crate::peers::serve_nodes;
use crate::permit::ConnectionPermit;
use crate::{Problem, access_log};

/// Of the connections that are being told that there is no room. Any more are just closed.
const MAX_TURNED_AWAY: usize = 256;
const TURNING_AWAY: Duration = Duration::from_secs(5);
const LAST_RESPONSES: Duration = Duration::from_secs(3);

/// Serves until `stop` resolves. Then it stops the service, and lets those who wait hear the outcome.
pub async fn serve(
    listener: TcpListener,
    tls: watch::Receiver<Option<TlsAcceptor>>,
    service: Arc<Service>,
    stop: impl Future<Output = ShutdownMode>,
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
    let serve_callers = async {
        loop {
            let stream = accept(&listener).await;
            let serve = |routes: &Router, place| {
                serve_caller(
                    stream,
                    tls.borrow().clone(),
                    routes.clone(),
                    http,
                    closing.clone(),
                    ConnectionPermit(Arc::new(place)),
                )
            };
            if let Ok(place) = Arc::clone(&room).try_acquire_owned() {
                tokio::spawn(serve(&routes, place));
            } else if let Ok(place) = Arc::clone(&porch).try_acquire_owned() {
                tokio::spawn(timeout(TURNING_AWAY, serve(&no_room, place)));
            }
        }
    };
    let mode = tokio::select! {
        never = serve_callers => never,
        never = serve_nodes(&service, &routes, &room, &closing) => match never {},
        () = service.until_lease_is_lost() => ShutdownMode::End,
        mode = stop => mode,
    };
    drop(listener);
    service.stop(mode).await;
    closing.cancel();
    let _ = timeout(LAST_RESPONSES, room.acquire_many(http.connections)).await;
    service.close().await;
}

async fn serve_caller(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Router,
    http: Http,
    closing: CancellationToken,
    permit: ConnectionPermit,
) -> Option<()> {
    let (peer, routes) = (tune(&stream, http)?, TowerToHyperService::new(routes));
    let stream = match tls {
        None => Either::Left(stream),
        Some(tls) => Either::Right(timeout(http.idle(), tls.accept(stream)).await.ok()?.ok()?),
    };
    let with_peer = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(permit.clone());
        routes.call(request)
    });
    converse(stream, with_peer, http.idle(), closing).await
}
