//! Running commands in a sandbox, and feeding, reading and signalling them.

use axum::Json;
use axum::body::Body;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use embercell_types::record::{Channel, Page};
use embercell_types::sandbox::{CommandRecord, CommandRequest, SignalRequest};
use tokio::time::timeout;

use super::{Call, USUAL_WAIT_SECONDS};
use crate::output::attachment;
use crate::query::{Query, idempotency_key};
use crate::tasks::{Fed, done_or_accepted};
use crate::{Payload, Problem};

pub async fn run(
    call: Call,
    mut query: Query,
    headers: HeaderMap,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    let request: CommandRequest = body.json().await?;
    // Its caller needs the answer before it can end.
    let goes_on =
        request.background == Some(true) || request.stdin_open.unwrap_or(request.terminal.is_some());
    let wait = query.wait_or(if goes_on { 0.0 } else { USUAL_WAIT_SECONDS })?;
    query.finish()?;
    let mut view = call.session().await?.run(request, idempotency_key(&headers)?).await?;
    match wait.is_zero() {
        true => drop(
            timeout(call.service.config().start_timeout(), view.until(|command| command.pid.is_some())).await,
        ),
        false => drop(timeout(wait, view.until(|_| false)).await),
    }
    let command = view.current();
    let location = [(LOCATION, format!("/v1/sandboxes/{}/commands/{}", call.id, command.id))];
    Ok((done_or_accepted(command.done), location, Json(command)))
}

pub async fn list(call: Call, query: Query) -> Result<Json<Page<CommandRecord>>, Problem> {
    query.finish()?;
    Ok(Json(Page::whole(call.service.commands(&call.caller, call.id).await?)))
}

pub async fn show(call: Call, mut query: Query) -> Result<Json<CommandRecord>, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    let mut view = call.command().await?;
    let _ = timeout(wait, view.until(|_| false)).await;
    Ok(Json(view.current()))
}

pub async fn write_stdin(call: Call, mut query: Query, body: Payload) -> Result<Json<Fed>, Problem> {
    let (offset, close) = (query.take("offset")?, query.flag("close")?);
    query.finish()?;
    // Input may pause for as long as the command runs.
    let size_bytes =
        call.session().await?.write_stdin(call.command_name()?, offset, body.unhurried(), close).await?;
    Ok(Json(Fed { size_bytes }))
}

pub async fn stdout(call: Call, query: Query) -> Result<Response, Problem> {
    stream(Channel::Stdout, call, query).await
}

pub async fn stderr(call: Call, query: Query) -> Result<Response, Problem> {
    stream(Channel::Stderr, call, query).await
}

async fn stream(channel: Channel, call: Call, mut query: Query) -> Result<Response, Problem> {
    let (offset, follow) = (query.take("offset")?, query.flag("follow")?);
    query.finish()?;
    let (offset, output) = call.command().await?.output(channel, offset, follow)?;
    let body = attachment(&channel.to_string(), Body::from_stream(output));
    Ok(([("embercell-offset", offset.to_string())], body).into_response())
}

pub async fn signal(call: Call, query: Query, body: Payload) -> Result<StatusCode, Problem> {
    query.finish()?;
    let SignalRequest { signal } = body.json().await?;
    call.session().await?.signal(call.command_name()?, &signal).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn resize(call: Call, query: Query, body: Payload) -> Result<StatusCode, Problem> {
    query.finish()?;
    let size = body.json().await?;
    call.session().await?.resize(call.command_name()?, size).await?;
    Ok(StatusCode::NO_CONTENT)
}
