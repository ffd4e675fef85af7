//! Gives each request an id, logs it and counts it in the metrics.

use std::net::SocketAddr;
use std::time::Instant;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use embercell_policy::Caller;
use embercell_types::text::printable;
use tracing::Instrument;
use uuid::Uuid;

use crate::{App, Problem};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Monitors poll these routes all day, so only their failures are logged.
const PROBES: [&str; 3] = ["/healthz", "/readyz", "/metrics"];

/// In the extensions of each request that is logged.
#[derive(Clone)]
pub struct RequestId(pub Box<str>);

/// Returns the id that the caller or a proxy sent if it is safe to log, or else a new one.
fn id_for(headers: &HeaderMap) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let given = given.filter(|id| (1..=128).contains(&id.len()) && id.bytes().all(is_plain));
    given.map_or_else(|| Uuid::now_v7().to_string(), String::from)
}

/// The query is left out, because a token may be in it.
pub async fn note_exchange(
    State(daemon): App,
    Extension(peer): Extension<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    let request_id = id_for(request.headers());
    let began = Instant::now();
    let method = printable(request.method().as_str(), 20);
    let path = printable(request.uri().path(), 300);
    // The request keeps its id if it is relayed to another node.
    let id = HeaderValue::try_from(&request_id).ok();
    id.clone().map(|id| request.headers_mut().insert(REQUEST_ID, id));
    request.extensions_mut().insert(RequestId(request_id.as_str().into()));
    let span = tracing::error_span!("request", %request_id);
    let mut response = next.run(request).instrument(span.clone()).await;

    let status = response.status();
    let code = response.extensions().get::<Problem>().map(|problem| problem.code);
    daemon.metrics.note_response(status.as_u16(), code);
    if !(status.is_success() && PROBES.contains(&path.as_str())) {
        let key = response.extensions().get::<Caller>().map(|caller| &caller.key);
        tracing::info!(
            parent: &span,
            %method,
            %path,
            status = status.as_u16(),
            code,
            duration_ms = began.elapsed().as_micros() as f64 / 1000.0,
            peer = %peer.ip(),
            tenant = key.map(|key| &key.tenant),
            key_id = key.map(|key| tracing::field::display(key.id)),
            "answered"
        );
    }
    id.map(|id| response.headers_mut().insert(REQUEST_ID, id));
    response
}
