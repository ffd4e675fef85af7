//! Accepts connections, and winds them down when the daemon stops.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderValue, StatusCode};
use axum::{Router, middleware};
use embercell_policy::config::Http;
use embercell_vmm_manager::daemon::{Daemon, ShutdownMode};
use hyper::service::{Service as _, service_fn};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::connection::{accept, serve_http, tune};
use crate::front::Front;
use crate::hops::FORWARDED_PROTO;
use crate::peers::serve_nodes;
use crate::permit::ConnectionPermit;
use crate::{Problem, access_log};

/// How many connections over the limit may be sent a refusal at once. Any more are just closed.
const MAX_REFUSED: usize = 256;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// Serves until `stop` resolves. Then it stops the daemon, and lets open requests get their responses.
pub async fn serve(
    listener: TcpListener,
    tls: watch::Receiver<Option<TlsAcceptor>>,
    daemon: Arc<Daemon>,
    stop: impl Future<Output = ShutdownMode>,
) {
    let http = daemon.config().http;
    let closing = CancellationToken::new();
    let routes = Front::router(&daemon);
    let too_many = Router::new().fallback(async || {
        let detail = "the server has as many connections as it may (http.connections)";
        let problem = Problem::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_connections", detail);
        ([("connection", "close")], problem)
    });
    let too_many =
        too_many.layer(middleware::from_fn_with_state(Arc::clone(&daemon), access_log::note_exchange));
    let permits = Arc::new(Semaphore::new(http.connections as usize));
    let spare_permits = Arc::new(Semaphore::new(MAX_REFUSED));
    let serve_callers = async {
        loop {
            let stream = accept(&listener).await;
            let serve = |routes: &Router, permit| {
                serve_caller(
                    stream,
                    tls.borrow().clone(),
                    routes.clone(),
                    http,
                    closing.clone(),
                    ConnectionPermit(Arc::new(permit)),
                )
            };
            if let Ok(permit) = Arc::clone(&permits).try_acquire_owned() {
                tokio::spawn(serve(&routes, permit));
            } else if let Ok(permit) = Arc::clone(&spare_permits).try_acquire_owned() {
                tokio::spawn(timeout(REFUSAL_TIMEOUT, serve(&too_many, permit)));
            }
        }
    };
    let mode = tokio::select! {
        never = serve_callers => never,
        never = serve_nodes(&daemon, &routes, &permits, &closing) => match never {},
        () = daemon.until_lease_is_lost() => ShutdownMode::End,
        mode = stop => mode,
    };
    drop(listener);
    daemon.stop(mode).await;
    closing.cancel();
    let _ = timeout(DRAIN_TIMEOUT, permits.acquire_many(http.connections)).await;
    daemon.close().await;
}

async fn serve_caller(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Router,
    http: Http,
    closing: CancellationToken,
    permit: ConnectionPermit,
) -> Option<()> {
    let peer = tune(&stream, http)?;
    let routes = TowerToHyperService::new(routes);
    let is_tls = tls.is_some();
    let stream = match tls {
        None => Either::Left(stream),
        Some(tls) => Either::Right(timeout(http.idle(), tls.accept(stream)).await.ok()?.ok()?),
    };
    let with_peer = service_fn(move |mut request: hyper::Request<_>| {
        if is_tls {
            request.headers_mut().insert(FORWARDED_PROTO, HeaderValue::from_static("https"));
        }
        request.extensions_mut().insert(peer);
        request.extensions_mut().insert(permit.clone());
        routes.call(request)
    });
    serve_http(stream, with_peer, http.idle(), closing).await
}
