//! Turns a bearer key into the caller that handlers act for, for as long as that key is valid.

use std::io;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use embercell_policy::Caller;
use embercell_types::tenancy::Role;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::tenants::KeyWatch;
use futures_util::{StreamExt, stream};

use crate::access_log::RequestId;
use crate::{App, Problem};

/// Where E2B's SDKs send a key.
pub const E2B_KEY_HEADER: &str = "x-api-key";
const NOT_VALID: &str = "this key is unknown, expired or revoked";
/// The routes that a `monitor` key may call. Every other route needs at least `read_only`.
const MONITOR_ROUTES: [&str; 3] = ["/metrics", "/v1/status", "/v1/nodes"];

/// Whether the node that relayed a request has counted it against its tenant's rate.
#[derive(Clone, Copy)]
pub struct AlreadyCounted(pub bool);

pub async fn require_key(State(daemon): App, request: Request, next: Next) -> Result<Response, Problem> {
    let advice = "send `Authorization: Bearer KEY`; `embercell keys create` makes a key";
    let key = bearer_in(request.headers()).ok_or_else(|| Problem::unauthorized(advice))?.to_owned();
    serve_with_key(&daemon, &key, request, next).await
}

pub fn bearer_in(headers: &HeaderMap) -> Option<&str> {
    let (scheme, key) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| key.trim())
}

pub async fn serve_with_key(
    daemon: &Daemon,
    key: &str,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let watch = daemon.tenants.watch_keys();
    let caller =
        daemon.tenants.accounts().authenticate(key).await?.ok_or_else(|| Problem::unauthorized(NOT_VALID))?;
    Ok(serve_as(daemon, watch, caller, request, next).await)
}

pub async fn serve_as(
    daemon: &Daemon,
    watch: KeyWatch,
    caller: Caller,
    request: Request,
    next: Next,
) -> Response {
    let mut response = serve(daemon, watch, caller.clone(), request, next).await.into_response();
    // The audit log and the access log read the caller from the response.
    response.extensions_mut().insert(caller);
    response
}

async fn serve(
    daemon: &Daemon,
    watch: KeyWatch,
    mut caller: Caller,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    caller.was_forwarded = request.extensions().get::<AlreadyCounted>().is_some_and(|counted| counted.0);
    caller.request_id = request.extensions_mut().remove().map(|RequestId(id)| id);
    // A leaked key must not be able to use up the rate that its revocation needs.
    if !(request.method() == Method::DELETE && request.uri().path().starts_with("/v1/keys/")) {
        daemon.quotas.count_request(&caller).await?;
    }
    let path = request.uri().path();
    if !MONITOR_ROUTES.contains(&path) && !path.starts_with("/v1/nodes/") {
        caller.require_role(Role::ReadOnly).map_err(Error::from)?;
    }
    let mut invalid = Box::pin(watch.until_invalid(caller.key.clone()));
    request.extensions_mut().insert(caller);

    let response = tokio::select! {
        biased;
        response = next.run(request) => response,
        () = &mut invalid => return Err(Problem::unauthorized(NOT_VALID)),
    };
    Ok(response.map(|body| if body.size_hint().exact().is_some() { body } else { cut_off(body, invalid) }))
}

/// Ends a stream with an error, so that its reader cannot take it for complete.
fn cut_off(body: Body, invalid: impl Future<Output = ()> + Send + Unpin + 'static) -> Body {
    Body::from_stream(stream::try_unfold(
        (body.into_data_stream(), invalid),
        |(mut chunks, mut invalid)| async {
            let chunk = tokio::select! {
                biased;
                () = &mut invalid => return Err(io::Error::other(NOT_VALID)),
                chunk = chunks.next() => chunk.transpose().map_err(io::Error::other)?,
            };
            Ok(chunk.map(|chunk| (chunk, (chunks, invalid))))
        },
    ))
}
