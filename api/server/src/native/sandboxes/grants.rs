//! Tokens for a sandbox's ports.

use std::sync::Arc;

use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::response::NoContent;
use embercell_types::record::Page;
use embercell_types::sandbox::{PortGrant, PortRequest};
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use schemars::JsonSchema;
use serde::Serialize;

use crate::body::JsonBody;
use crate::native::content::{Created, Reply};
use crate::native::routes::Routes;
use crate::sandbox_call::Call;
use crate::{Problem, e2b, ports};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .post("/v1/sandboxes/{id}/ports", open)
        .named("open_port", "Make a token that reaches one port")
        .get("/v1/sandboxes/{id}/ports", list)
        .named("list_ports", "List what a sandbox's tokens reach")
        .delete("/v1/sandboxes/{id}/ports/{grant}", close)
        .named("close_port", "Withdraw a token, and cut its connections")
}

/// The one time that the token is shown.
#[derive(Serialize, JsonSchema)]
struct NewPortGrant {
    #[serde(flatten)]
    details: PortGrant,
    token: String,
    /// With the token in it, for a browser or for a client that can set no header.
    url: String,
}

async fn open(
    call: Call,
    headers: HeaderMap,
    JsonBody(request): JsonBody<PortRequest>,
) -> Result<Created<NewPortGrant>, Problem> {
    if request.port == e2b::SANDBOX_PORT {
        return Err(Problem::invalid("port", "is the one that E2B's SDKs use for commands and files"));
    }
    let (details, token) = call.daemon.port_tokens.open(&call.caller, call.id, request).await?;
    // Guests are served where the API is, so the URL gets the port and the scheme of this request.
    let asked = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let port = asked.and_then(|host| host.port_u16()).map_or(String::new(), |port| format!(":{port}"));
    let scheme = ports::scheme(&headers);
    let url = format!("{scheme}://{}{port}/?{}={token}", details.host, ports::TOKEN_NAME);
    Ok(Reply::created(NewPortGrant { details, token, url }))
}

async fn list(call: Call) -> Result<Json<Page<PortGrant>>, Problem> {
    Ok(Json(Page::whole(call.daemon.port_tokens.list(&call.caller, call.id).await?)))
}

async fn close(call: Call) -> Result<NoContent, Problem> {
    call.daemon
        .port_tokens
        .close(&call.caller, call.id, call.part.parse().map_err(|_| Error::NotFound("token"))?)
        .await?;
    Ok(NoContent)
}
