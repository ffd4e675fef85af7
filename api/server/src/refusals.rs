//! Puts refused requests in the audit log.

use std::net::SocketAddr;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use embercell_store::audit::{Event, Refused};

use crate::{App, Problem};

/// A read counts as refused only for its key or its rate. A change counts for any client error but 404 and 405.
fn is_refusal(method: &Method, status: StatusCode) -> bool {
    match status.as_u16() {
        401 | 403 | 429 => true,
        404 | 405 => false,
        _ => status.is_client_error() && !method.is_safe(),
    }
}

pub async fn note_refusals(
    State(daemon): App,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let method = request.method().clone();
    let uri = request.uri().clone();
    let response = next.run(request).await;
    if let Some(Problem { status, code, detail, field, .. }) = response.extensions().get().cloned()
        && is_refusal(&method, status)
    {
        // Only a policy's message is logged. The message for a malformed request may quote the request.
        let detail = matches!(status.as_u16(), 401 | 403 | 429).then_some(detail);
        let refused = Refused { peer: peer.ip().to_string(), status: status.as_u16(), code, field, detail };
        let event = Event::refused(response.extensions().get(), &format!("{method} {}", uri.path()), refused);
        // On a task of its own, so that a caller cannot stay out of the log by hanging up.
        let _ = tokio::spawn(async move { daemon.refusals.note(event).await }).await;
    }
    response
}
