//! The exact bytes that a guest produced. A browser is never allowed to render them.

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{
    CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, X_CONTENT_TYPE_OPTIONS,
};
use axum::response::{IntoResponse, Response};
use embercell_policy::Caller;
use embercell_types::record::Channel;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::query::{Query, Target};
use crate::{App, Problem};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub fn attachment(name: &str, body: Body) -> Response {
    let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(name, ESCAPED_IN_NAMES));
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, &disposition),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    (headers, body).into_response()
}

pub async fn stdout(
    app: App,
    caller: Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Response, Problem> {
    stream(Channel::Stdout, app, caller, target, query).await
}

pub async fn stderr(
    app: App,
    caller: Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Response, Problem> {
    stream(Channel::Stderr, app, caller, target, query).await
}

async fn stream(
    channel: Channel,
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    mut query: Query,
) -> Result<Response, Problem> {
    let (offset, follow, attempt) =
        (query.take("offset")?.unwrap_or(0), query.flag("follow")?, query.take("attempt")?);
    query.finish()?;
    let output = service.task(&caller, target.id).await?.output(channel, offset, follow, attempt)?;
    Ok(attachment(&channel.to_string(), Body::from_stream(output)))
}

pub async fn artifact(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<impl IntoResponse, Problem> {
    query.finish()?;
    let (artifact, content) = service.task(&caller, target.id).await?.artifact(&target.path).await?;
    let headers =
        [(CONTENT_LENGTH, artifact.size_bytes.to_string()), (ETAG, format!("\"{}\"", artifact.sha256))];
    let body = Body::from_stream(content);
    Ok((headers, attachment(artifact.path.rsplit('/').next().unwrap_or_default(), body)))
}
