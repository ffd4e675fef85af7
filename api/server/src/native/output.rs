//! A task's output and artifacts, byte for byte.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_LENGTH, ETAG};
use axum::response::{IntoResponse, Response};
use embercell_policy::Caller;
use embercell_types::record::Channel;
use embercell_vmm_manager::daemon::Daemon;
use schemars::JsonSchema;
use serde::Deserialize;

use super::content::BYTES;
use super::parameters::ReadOutput;
use super::routes::Routes;
use crate::attachment::attachment;
use crate::query::{Query, Target};
use crate::{App, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/v1/tasks/{id}/stdout", stdout)
        .named("read_stdout", "Read a task's standard output")
        .responds(200, Some(BYTES))
        .get("/v1/tasks/{id}/stderr", stderr)
        .named("read_stderr", "Read a task's standard error")
        .responds(200, Some(BYTES))
        .get("/v1/tasks/{id}/artifacts/{*path}", artifact)
        .named("read_artifact", "Read a file that was collected")
        .responds(200, Some(BYTES))
}

#[derive(Deserialize, JsonSchema)]
struct Attempt {
    attempt: Option<u32>,
}

async fn stdout(
    app: App,
    caller: Extension<Caller>,
    target: Target,
    query: Query<ReadOutput>,
    attempt: Query<Attempt>,
) -> Result<Response, Problem> {
    stream(Channel::Stdout, app, caller, target, query, attempt).await
}

async fn stderr(
    app: App,
    caller: Extension<Caller>,
    target: Target,
    query: Query<ReadOutput>,
    attempt: Query<Attempt>,
) -> Result<Response, Problem> {
    stream(Channel::Stderr, app, caller, target, query, attempt).await
}

async fn stream(
    channel: Channel,
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    Query(ReadOutput { offset, follow }): Query<ReadOutput>,
    Query(Attempt { attempt }): Query<Attempt>,
) -> Result<Response, Problem> {
    let output =
        daemon.tasks.get(&caller, target.id).await?.output(channel, offset.unwrap_or(0), follow, attempt)?;
    Ok(attachment(&channel.to_string(), Body::from_stream(output)))
}

async fn artifact(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Response, Problem> {
    let (artifact, content) = daemon.tasks.get(&caller, target.id).await?.artifact(&target.path).await?;
    let headers =
        [(CONTENT_LENGTH, artifact.size_bytes.to_string()), (ETAG, format!("\"{}\"", artifact.sha256))];
    let body = Body::from_stream(content);
    Ok((headers, attachment(artifact.path.rsplit('/').next().unwrap_or_default(), body)).into_response())
}
