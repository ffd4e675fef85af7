//! A command over a WebSocket. Binary messages are its input and its output. Hanging up leaves it running.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use embercell_types::record::{Channel, TaskError};
use embercell_types::sandbox::{TerminalNotice, TerminalRequest};
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::sandboxes::{CommandName, Session};
use futures_util::stream::{self, SplitSink, SplitStream};
use futures_util::{SinkExt, Stream, StreamExt};
use serde_json::json;
use tokio::time::timeout;

use crate::Problem;
use crate::native::parameters::Offset;
use crate::native::routes::Routes;
use crate::permit::ConnectionPermit;
use crate::query::Query;
use crate::sandbox_call::Call;

const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// Proxies close a connection that is silent for long.
const PING_EVERY: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/v1/sandboxes/{id}/commands/{command}/terminal", attach)
        .named("attach_terminal", "Join a command's input and output to a WebSocket")
        .responds(101, None)
}

fn text(notice: &TerminalNotice) -> Message {
    Message::text(json!(notice).to_string())
}

async fn attach(
    call: Call,
    Extension(permit): Extension<ConnectionPermit>,
    Query(Offset { offset }): Query<Offset>,
    request: Request,
) -> Result<Response, Problem> {
    let view = call.command().await?;
    let name = call.command_name()?;
    let session = call.session().await?;
    let (offset, output) = view.clone().output(Channel::Stdout, offset, true)?;
    let upgrade = WebSocketUpgrade::from_request(request, &()).await;
    let upgrade = upgrade.map_err(|why| Problem::new(StatusCode::BAD_REQUEST, "websocket_expected", why))?;
    let invalid = call.daemon.tenants.watch_keys().taken_late().until_invalid(call.caller.key);
    let bridge = async move |socket: WebSocket| {
        let (mut sink, mut source) = socket.split();
        let ending = tokio::select! {
            biased;
            () = invalid => Err(Problem::unauthorized("the key has expired, or was revoked")),
            outcome = pass_output(&mut sink, offset, output) => outcome,
            outcome = pass_input(&mut source, &session, name) => outcome,
            error = session.until_over() => Err(error.into()),
        };
        let last = match ending {
            Ok(Finish::CallerLeft) => return,
            Ok(Finish::CommandDone) => TerminalNotice::Done(Box::new(view.current())),
            Err(problem) => TerminalNotice::Error(TaskError::new(problem.code, problem.detail)),
        };
        let close = async {
            sink.send(text(&last)).await?;
            sink.close().await?;
            // Closing on unread input would reset the connection, and lose the last message.
            while source.next().await.transpose()?.is_some() {}
            Ok::<_, axum::Error>(())
        };
        let _ = timeout(CLOSE_TIMEOUT, close).await;
        drop(permit);
    };
    Ok(upgrade.max_message_size(MAX_MESSAGE_BYTES).max_frame_size(MAX_MESSAGE_BYTES).on_upgrade(bridge))
}

enum Finish {
    CallerLeft,
    CommandDone,
}

async fn pass_output(
    sink: &mut SplitSink<WebSocket, Message>,
    offset: u64,
    output: impl Stream<Item = Result<Bytes, Error>>,
) -> Result<Finish, Problem> {
    let mut output = pin!(output);
    let mut message = text(&TerminalNotice::Offset(offset));
    while sink.send(message).await.is_ok() {
        message = match timeout(PING_EVERY, output.next()).await {
            Ok(Some(bytes)) => Message::Binary(bytes?),
            Ok(None) => return Ok(Finish::CommandDone),
            Err(_) => Message::Ping(Bytes::new()),
        };
    }
    Ok(Finish::CallerLeft)
}

async fn pass_input(
    source: &mut SplitStream<WebSocket>,
    session: &Session,
    name: CommandName,
) -> Result<Finish, Problem> {
    let write = async |bytes, close| {
        session.write_stdin(name, None, stream::iter([Ok(bytes)]), close).await.map(drop)
    };
    while let Some(Ok(message)) = source.next().await {
        let outcome = match message {
            Message::Binary(bytes) => write(bytes, false).await,
            Message::Text(request) => match serde_json::from_str(&request) {
                Ok(TerminalRequest::Resize(size)) => session.resize(name, size).await,
                Ok(TerminalRequest::CloseStdin(close)) => write(Bytes::new(), close).await,
                Err(_) => {
                    return Err(Problem::invalid(
                        "message",
                        "text must be `resize` or `close_stdin`; input is binary",
                    ));
                }
            },
            Message::Close(_) => break,
            Message::Ping(_) | Message::Pong(_) => Ok(()),
        };
        match outcome {
            // The connection stays open, because the command's last output is still to come.
            Err(Error::StdinClosed | Error::CommandEnded) => {}
            other => other?,
        }
    }
    Ok(Finish::CallerLeft)
}
