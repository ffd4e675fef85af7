//! Tokens for a sandbox's ports.

use axum::Json;
use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use embercell_types::record::Page;
use embercell_types::sandbox::{PortGrant, PortRequest};
use embercell_vmm_manager::error::Error;
use schemars::JsonSchema;
use serde::Serialize;

use super::Call;
use crate::query::Query;
use crate::{Payload, Problem, e2b, ports};

/// The one time that the token is shown.
#[derive(Serialize, JsonSchema)]
pub struct NewPortGrant {
    #[serde(flatten)]
    details: PortGrant,
    token: String,
    /// With the token in it, for a browser or for a client that can set no header.
    url: String,
}

pub async fn open(
    call: Call,
    query: Query,
    headers: HeaderMap,
    body: Payload,
) -> Result<(StatusCode, Json<NewPortGrant>), Problem> {
    query.finish()?;
    let request: PortRequest = body.json().await?;
    if request.port == e2b::SANDBOX_PORT {
        return Err(Problem::invalid("port", "is the one that E2B's SDKs use for commands and files"));
    }
    let (details, token) = call.service.open_port(&call.caller, call.id, request).await?;
    // Guests are served where the API is, so the caller reaches them as it reached that.
    let asked = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let port = asked.and_then(|host| host.port_u16()).map_or(String::new(), |port| format!(":{port}"));
    let scheme = ports::scheme(&call.service, &headers);
    let url = format!("{scheme}://{}{port}/?{}={token}", details.host, ports::TOKEN_NAME);
    Ok((StatusCode::CREATED, Json(NewPortGrant { details, token, url })))
}

pub async fn list(call: Call, query: Query) -> Result<Json<Page<PortGrant>>, Problem> {
    query.finish()?;
    Ok(Json(Page::whole(call.service.port_grants(&call.caller, call.id).await?)))
}

pub async fn close(call: Call, query: Query) -> Result<StatusCode, Problem> {
    query.finish()?;
    call.service
        .close_port(&call.caller, call.id, call.part.parse().map_err(|_| Error::NotFound("token"))?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
