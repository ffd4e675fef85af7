//! E2B's processes, which are commands here.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use embercell_types::record;
use embercell_types::request::{CommandLine, Object};
use embercell_types::sandbox::{CommandRecord, CommandRequest, TerminalSize};
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::sandboxes::{CommandName, CommandView, Session};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::access::Guest;
use super::process_events::ProcessEvents;
use super::rpc;
use crate::{App, Payload, Problem};

const TAG_LABEL: &str = "e2b.tag";

type Answer = Result<Json<Value>, Problem>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct StartRequest {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

/// The fields of all requests about a running process. Each request uses some of them.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    process: Selector,
    pty: Option<Pty>,
    input: Input,
    signal: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Input {
    #[serde(alias = "pty")]
    stdin: String,
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<Request>,
    data: Option<Request>,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl Selector {
    fn find(&self, session: &Session) -> Result<(CommandName, CommandView), Problem> {
        let is_it = |command: &CommandRecord| match (self.pid, &self.tag) {
            (Some(pid), _) => command.pid == Some(pid),
            (_, tag) => tag.is_some() && command.labels.get(TAG_LABEL) == tag.as_ref(),
        };
        let found = session.commands().find_map(|mut view| {
            view.inspect(|command| is_it(command).then_some(command.id)).map(|id| (CommandName::Id(id), view))
        });
        Ok(found.ok_or(Error::NotFound("process"))?)
    }
}

async fn write(session: &Session, name: CommandName, Input { stdin }: Input) -> Result<(), Problem> {
    let bytes =
        Bytes::from(STANDARD.decode(stdin).map_err(|_| Problem::invalid("input", "is not valid base64"))?);
    Ok(session.write_stdin(name, None, stream::iter([Ok(bytes)]), false).await.map(drop)?)
}

pub async fn start(
    State(daemon): App,
    guest: Guest,
    headers: HeaderMap,
    body: Payload,
) -> Result<Response, Problem> {
    let StartRequest { process: Config { cmd, args, envs, cwd }, pty, tag, stdin } =
        rpc::only_message(body).await?;
    let longest = f64::from(daemon.config().limits.timeout_seconds);
    let timeout_seconds = rpc::time_allowed(&headers).map(|time| time.as_secs_f64().min(longest));
    let request = CommandRequest {
        command: Some(CommandLine::Argv([cmd].into_iter().chain(args).collect())),
        user: guest.user.clone(),
        env: Some(envs),
        workdir: Some(guest.resolve(&cwd.unwrap_or_default())?),
        stdin_open: Some(pty.is_some() || stdin != Some(false)),
        terminal: pty.map(|pty| Object(pty.into())),
        timeout_seconds,
        background: Some(timeout_seconds.is_none()),
        labels: tag.map(|tag| [(TAG_LABEL.to_owned(), tag)].into()),
        ..CommandRequest::default()
    };
    let mut view = guest.session.run(request, None).await?;
    let process_events = ProcessEvents::new(guest.session, view.clone(), [0, 0]);
    // A busy guest may take long to start it.
    let patience = Duration::from_secs_f64(timeout_seconds.unwrap_or(longest));
    timeout(patience.max(daemon.config().start_timeout()), view.until(|command| command.pid.is_some()))
        .await
        .map_err(|_| rpc::deadline_exceeded())?;
    match view.inspect(|command| (command.pid, command.state, command.error.clone())) {
        (None, record::State::Failed, Some(error)) => {
            Err(Problem::new(StatusCode::BAD_REQUEST, "invalid_field", error.message))
        }
        _ => Ok(process_events.respond(&headers)),
    }
}

/// As with E2B, the process's earlier output is not sent again.
pub async fn connect(
    Guest { session, .. }: Guest,
    headers: HeaderMap,
    body: Payload,
) -> Result<Response, Problem> {
    let (_, mut view) = rpc::only_message::<Request>(body).await?.process.find(&session)?;
    let offsets = view.inspect(|command| [command.stdout.size_bytes, command.stderr.size_bytes]);
    Ok(ProcessEvents::new(session, view, offsets).respond(&headers))
}

/// Lists the processes without their environment variables, which may be secret.
pub async fn list(Guest { session, .. }: Guest) -> Answer {
    let describe = |command: &CommandRecord| {
        let (cmd, args) = command.command.split_first()?;
        let config = json!({"cmd": cmd, "args": args, "cwd": command.workdir});
        Some(json!({"pid": command.pid?, "tag": command.labels.get(TAG_LABEL), "config": config}))
    };
    Ok(Json(
        json!({"processes": Vec::from_iter(session.commands().filter_map(|mut view| view.inspect(describe)))}),
    ))
}

pub async fn update(Guest { session, .. }: Guest, body: Payload) -> Answer {
    let Request { process, pty, .. } = body.json().await?;
    let (name, _) = process.find(&session)?;
    if let Some(pty) = pty {
        session.resize(name, pty.into()).await?;
    }
    Ok(Json(json!({})))
}

pub async fn send_input(Guest { session, .. }: Guest, body: Payload) -> Answer {
    let Request { process, input, .. } = body.json().await?;
    write(&session, process.find(&session)?.0, input).await.map(|()| Json(json!({})))
}

pub async fn stream_input(Guest { session, .. }: Guest, body: Payload) -> Result<Response, Problem> {
    let (mut chunks, mut buffer) = body.chunks_and_buffer();
    let mut name = None;
    loop {
        while let Some(InputEvent { start, data }) = buffer.consume(rpc::take_message)? {
            if let Some(start) = start {
                name = Some(start.process.find(&session)?.0);
            }
            if let Some(data) = data {
                write(
                    &session,
                    name.ok_or_else(|| Problem::invalid("start", "must come first"))?,
                    data.input,
                )
                .await?;
            }
        }
        let chunk = tokio::select! {
            chunk = chunks.next() => chunk,
            error = session.until_over() => return Err(error.into()),
        };
        match chunk.transpose().map_err(Error::BodyBroken)? {
            Some(chunk) => buffer.append(&chunk)?,
            None if buffer.is_empty() => return Ok(rpc::respond_once(&json!({}))),
            None => return Err(rpc::cut_short()),
        }
    }
}

pub async fn send_signal(Guest { session, .. }: Guest, body: Payload) -> Answer {
    let Request { process, signal, .. } = body.json().await?;
    let signal = match (signal.as_str(), signal.as_u64()) {
        (Some("SIGNAL_SIGKILL"), _) | (_, Some(9)) => "SIGKILL",
        (Some("SIGNAL_SIGTERM"), _) | (_, Some(15)) => "SIGTERM",
        _ => return Err(Problem::invalid("signal", "must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")),
    };
    let (name, mut view) = process.find(&session)?;
    session.signal(name, signal).await?;
    if signal == "SIGKILL" {
        // Waits for the process to end, so that the next list does not have it.
        let _ = timeout(Duration::from_secs(5), view.until(|_| false)).await;
    }
    Ok(Json(json!({})))
}

pub async fn close_stdin(Guest { session, .. }: Guest, body: Payload) -> Answer {
    let (name, _) = body.json::<Request>().await?.process.find(&session)?;
    session.write_stdin(name, None, stream::empty(), true).await?;
    Ok(Json(json!({})))
}
