//! The audit log: reading it, and putting refusals in it.

use std::net::SocketAddr;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_store::audit::{Event, Refused, Selection};
use embercell_types::record::Page;
use serde_json::Value;

use crate::query::Query;
use crate::{App, Problem};

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Value>>, Problem> {
    let selection = Selection {
        node: query.take::<uuid::Uuid>("node")?.map(|node| node.to_string()),
        tenant: query.take("tenant")?,
        action: query.take("action")?,
        since: query.time("since")?,
        oldest_first: query.flag("oldest_first")?,
    };
    let (cursor, limit) = (query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.accounts().audit(&caller, selection, cursor, limit).await?))
}

/// A read is refused only for who asks, or how often. A change is refused for any reason that is the caller's.
fn is_refusal(method: &Method, status: StatusCode) -> bool {
    match status.as_u16() {
        401 | 403 | 429 => true,
        404 | 405 => false,
        _ => status.is_client_error() && !method.is_safe(),
    }
}

pub async fn note_refusals(
    State(service): App,
    Extension(peer): Extension<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = next.run(request).await;
    if let Some(Problem { status, code, detail, field, .. }) = response.extensions().get().cloned()
        && is_refusal(&method, status)
    {
        // Only a policy's words. Those for a mistake may quote the request.
        let detail = matches!(status.as_u16(), 401 | 403 | 429).then_some(detail);
        let refused = Refused { peer: peer.ip().to_string(), status: status.as_u16(), code, field, detail };
        let event = Event::refused(response.extensions().get(), &format!("{method} {}", uri.path()), refused);
        // On a task of its own, so that a caller cannot stay out of the log by hanging up.
        let _ = tokio::spawn(async move { service.note_refusal(event).await }).await;
    }
    response
}
