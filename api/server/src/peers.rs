//! Serves the other nodes of a fleet: the requests that they relay, and what they ask about tasks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use embercell_vmm_manager::task::Service;
use hyper::body::Incoming;
use hyper::service::{Service as _, service_fn};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::connection::{accept, converse, tune};
use crate::permit::ConnectionPermit;
use crate::relay::{RELAYED, Relayed};

/// Of connections that have not yet proved to be a node's.
const MAX_STRANGERS: usize = 256;
const GREETING: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(120);

/// Never returns. Nodes take their places from the same `room` as callers.
pub async fn serve_nodes(
    service: &Arc<Service>,
    routes: &Router,
    room: &Arc<Semaphore>,
    closing: &CancellationToken,
) -> Infallible {
    let Some(listener) = service.take_listener_for_nodes() else { return std::future::pending().await };
    let porch = Arc::new(Semaphore::new(MAX_STRANGERS));
    loop {
        let stream = accept(&listener).await;
        if let Ok(stranger) = Arc::clone(&porch).try_acquire_owned() {
            tokio::spawn(serve_node(
                stream,
                stranger,
                Arc::clone(service),
                routes.clone(),
                Arc::clone(room),
                closing.clone(),
            ));
        }
    }
}

async fn serve_node(
    stream: TcpStream,
    stranger: OwnedSemaphorePermit,
    service: Arc<Service>,
    routes: Router,
    room: Arc<Semaphore>,
    closing: CancellationToken,
) -> Option<()> {
    let address = tune(&stream, service.config().http)?;
    let greeted = timeout(GREETING, service.greet_node(stream)).await.ok()?;
    let stream =
        greeted.inspect_err(|error| tracing::debug!(%address, %error, "turned a stranger away")).ok()?;
    let (permit, routes) =
        (ConnectionPermit(Arc::new(room.try_acquire_owned().ok()?)), TowerToHyperService::new(routes));
    drop(stranger);
    let answer = service_fn(move |mut request: hyper::Request<Incoming>| {
        let (service, routes, permit) = (Arc::clone(&service), routes.clone(), permit.clone());
        async move {
            let Some(mark) = request.headers_mut().remove(RELAYED) else {
                return Ok(or_not_found(
                    service.answer_node(request.uri().path()).await.map(Body::from_stream),
                ));
            };
            let Some(relayed) = Relayed::parse(&mark) else { return Ok(or_not_found(None)) };
            request.extensions_mut().insert(relayed);
            request.extensions_mut().insert(relayed.caller);
            request.extensions_mut().insert(permit);
            routes.call(request).await
        }
    });
    converse(stream, answer, IDLE, closing).await
}

fn or_not_found(body: Option<Body>) -> Response {
    body.ok_or(StatusCode::NOT_FOUND).into_response()
}
