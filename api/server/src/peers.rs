//! Serves the other nodes of a fleet: the requests that they relay, and what they ask about tasks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use embercell_vmm_manager::cluster::PeerListener;
use embercell_vmm_manager::daemon::Daemon;
use hyper::body::Incoming;
use hyper::service::{Service as _, service_fn};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::auth::AlreadyCounted;
use crate::connection::{accept, serve_http, tune};
use crate::permit::ConnectionPermit;
use crate::relay::{RELAYED, Relayed};

/// How many connections may be open that have not yet proved to come from a node.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(120);

/// Never returns. Connections from nodes use the same `permits` as those from callers.
pub async fn serve_nodes(
    daemon: &Arc<Daemon>,
    routes: &Router,
    permits: &Arc<Semaphore>,
    closing: &CancellationToken,
) -> Infallible {
    let Some(listener) = daemon.cluster.take_listener() else { return std::future::pending().await };
    let listener = Arc::new(listener);
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    loop {
        let stream = accept(&listener.socket).await;
        if let Ok(handshake_permit) = Arc::clone(&handshakes).try_acquire_owned() {
            tokio::spawn(serve_node(
                stream,
                handshake_permit,
                Arc::clone(&listener),
                Arc::clone(daemon),
                routes.clone(),
                Arc::clone(permits),
                closing.clone(),
            ));
        }
    }
}

async fn serve_node(
    stream: TcpStream,
    handshake_permit: OwnedSemaphorePermit,
    listener: Arc<PeerListener>,
    daemon: Arc<Daemon>,
    routes: Router,
    permits: Arc<Semaphore>,
    closing: CancellationToken,
) -> Option<()> {
    let address = tune(&stream, daemon.config().http)?;
    let greeted = timeout(HANDSHAKE_TIMEOUT, listener.handshake(stream)).await.ok()?;
    let stream =
        greeted.inspect_err(|error| tracing::debug!(%address, %error, "turned a stranger away")).ok()?;
    let permit = ConnectionPermit(Arc::new(permits.try_acquire_owned().ok()?));
    let routes = TowerToHyperService::new(routes);
    drop(handshake_permit);
    let answer = service_fn(move |mut request: hyper::Request<Incoming>| {
        let daemon = Arc::clone(&daemon);
        let routes = routes.clone();
        let permit = permit.clone();
        async move {
            let Some(mark) = request.headers_mut().remove(RELAYED) else {
                return Ok(or_not_found(
                    daemon.tasks.answer_peer(request.uri().path()).await.map(Body::from_stream),
                ));
            };
            let Some(relayed) = Relayed::parse(&mark) else { return Ok(or_not_found(None)) };
            request.extensions_mut().insert(relayed);
            request.extensions_mut().insert(AlreadyCounted(relayed.was_forwarded));
            request.extensions_mut().insert(relayed.caller);
            request.extensions_mut().insert(permit);
            routes.call(request).await
        }
    });
    serve_http(stream, answer, IDLE, closing).await
}

fn or_not_found(body: Option<Body>) -> Response {
    body.ok_or(StatusCode::NOT_FOUND).into_response()
}
