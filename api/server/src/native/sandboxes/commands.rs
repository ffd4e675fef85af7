//! Running commands in a sandbox, and feeding, reading and signalling them.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header::LOCATION;
use axum::response::{IntoResponse, NoContent, Response};
use embercell_types::record::{Channel, Page};
use embercell_types::sandbox::{CommandRecord, CommandRequest, SignalRequest, TerminalSize};
use embercell_vmm_manager::daemon::Daemon;
use tokio::time::timeout;

use crate::attachment::attachment;
use crate::body::JsonBody;
use crate::native::content::{BYTES, DoneOrAccepted, Reply, StdinProgress};
use crate::native::parameters::{ReadOutput, SANDBOX_WAIT, Wait, WriteStdin};
use crate::native::routes::Routes;
use crate::query::{IdempotencyKey, Query};
use crate::sandbox_call::Call;
use crate::{Payload, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .post("/v1/sandboxes/{id}/commands", run)
        .named("run_command", "Run a command in a sandbox")
        .get("/v1/sandboxes/{id}/commands", list)
        .named("list_commands", "List a sandbox's commands, newest first")
        .get("/v1/sandboxes/{id}/commands/{command}", show)
        .named("get_command", "Show a command, as soon as it is done or the wait is over")
        .post("/v1/sandboxes/{id}/commands/{command}/stdin", write_stdin)
        .named("write_command_stdin", "Append to the input of a command with stdin_open")
        .get("/v1/sandboxes/{id}/commands/{command}/stdout", stdout)
        .named("read_command_stdout", "Read a command's standard output")
        .responds(200, Some(BYTES))
        .get("/v1/sandboxes/{id}/commands/{command}/stderr", stderr)
        .named("read_command_stderr", "Read a command's standard error")
        .responds(200, Some(BYTES))
        .post("/v1/sandboxes/{id}/commands/{command}/signal", signal)
        .named("signal_command", "Send a signal to a command")
        .post("/v1/sandboxes/{id}/commands/{command}/resize", resize)
        .named("resize_terminal", "Set the size of a command's terminal")
}

async fn run(
    call: Call,
    Query(wait): Query<Wait>,
    IdempotencyKey(key): IdempotencyKey,
    JsonBody(request): JsonBody<CommandRequest>,
) -> Result<DoneOrAccepted<CommandRecord>, Problem> {
    // The caller must get the response before such a command can end.
    let goes_on =
        request.background == Some(true) || request.stdin_open.unwrap_or(request.terminal.is_some());
    let wait = wait.or(if goes_on { Duration::ZERO } else { SANDBOX_WAIT });
    let mut view = call.session().await?.run(request, key).await?;
    match wait.is_zero() {
        true => drop(
            timeout(call.daemon.config().start_timeout(), view.until(|command| command.pid.is_some())).await,
        ),
        false => drop(timeout(wait, view.until(|_| false)).await),
    }
    let command = view.current();
    let location = format!("/v1/sandboxes/{}/commands/{}", call.id, command.id);
    Ok(Reply::new(command.done, command).with_header(LOCATION, location))
}

async fn list(call: Call) -> Result<Json<Page<CommandRecord>>, Problem> {
    Ok(Json(Page::whole(call.daemon.sessions.commands(&call.caller, call.id).await?)))
}

async fn show(call: Call, Query(wait): Query<Wait>) -> Result<Json<CommandRecord>, Problem> {
    let mut view = call.command().await?;
    let _ = timeout(wait.or_zero(), view.until(|_| false)).await;
    Ok(Json(view.current()))
}

async fn write_stdin(
    call: Call,
    Query(WriteStdin { offset, close }): Query<WriteStdin>,
    body: Payload,
) -> Result<Json<StdinProgress>, Problem> {
    // Input may pause for as long as the command runs.
    let size_bytes = call
        .session()
        .await?
        .write_stdin(call.command_name()?, offset, body.chunks_without_deadline(), close)
        .await?;
    Ok(Json(StdinProgress { size_bytes }))
}

async fn stdout(call: Call, query: Query<ReadOutput>) -> Result<Response, Problem> {
    stream(Channel::Stdout, call, query).await
}

async fn stderr(call: Call, query: Query<ReadOutput>) -> Result<Response, Problem> {
    stream(Channel::Stderr, call, query).await
}

async fn stream(
    channel: Channel,
    call: Call,
    Query(ReadOutput { offset, follow }): Query<ReadOutput>,
) -> Result<Response, Problem> {
    let (offset, output) = call.command().await?.output(channel, offset, follow)?;
    let body = attachment(&channel.to_string(), Body::from_stream(output));
    Ok(([("embercell-offset", offset.to_string())], body).into_response())
}

async fn signal(
    call: Call,
    JsonBody(SignalRequest { signal }): JsonBody<SignalRequest>,
) -> Result<NoContent, Problem> {
    call.session().await?.signal(call.command_name()?, &signal).await?;
    Ok(NoContent)
}

async fn resize(call: Call, JsonBody(size): JsonBody<TerminalSize>) -> Result<NoContent, Problem> {
    call.session().await?.resize(call.command_name()?, size).await?;
    Ok(NoContent)
}
