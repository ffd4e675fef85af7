//! Joins this terminal to one in a sandbox.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Bytes, BytesMut};
use embercell_types::request::Object;
use embercell_types::sandbox::{
    CommandRecord, CommandRequest, TerminalNotice, TerminalRequest, TerminalSize,
};
use embercell_types::text::printable;
use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::conclusion;
use super::environment::Setting;
use super::remote::Remote;
use crate::signals::StopSignals;

const LOGIN_SHELL: &str = "command -v bash >/dev/null && exec bash -l; exec sh -l";
/// Ctrl-], as in telnet.
const DETACH_KEY: u8 = 0x1d;
const REPLAYED_BYTES: u64 = 16 << 10;
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Every key goes to the sandbox until it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

fn own_size() -> Result<TerminalSize> {
    ensure!(
        io::stdin().is_terminal(),
        "this needs a terminal; `embercell sandboxes exec` runs a command without one"
    );
    let size = termios::tcgetwinsize(io::stdin())?;
    let known = |length, usual| if length == 0 { usual } else { length };
    Ok(TerminalSize { rows: known(size.ws_row, 24), columns: known(size.ws_col, 80) })
}

enum Ending {
    Done(Box<CommandRecord>),
    Detached,
    Signalled(u8),
}

pub async fn open(sandbox: &Remote<'_>, setting: &Setting, command: Vec<String>) -> Result<u8> {
    let command =
        if command.is_empty() { ["/bin/sh", "-c", LOGIN_SHELL].map(String::from).into() } else { command };
    let request = CommandRequest { terminal: Some(Object(own_size()?)), ..setting.request(command)? };
    let command = sandbox.start(&request).await?;
    let ending = bridge(sandbox, &command, 0).await?;
    if let Ending::Signalled(_) = ending {
        // As when a terminal's window is closed.
        let _ = sandbox.signal(&command.id.to_string(), "SIGHUP").await;
    }
    Ok(conclude(sandbox, &command, ending))
}

pub async fn attach(sandbox: &Remote<'_>, command: &CommandRecord) -> Result<u8> {
    let offset = command.stdout.size_bytes.saturating_sub(REPLAYED_BYTES).max(command.stdout.first_offset);
    Ok(conclude(sandbox, command, bridge(sandbox, command, offset).await?))
}

fn conclude(sandbox: &Remote<'_>, command: &CommandRecord, ending: Ending) -> u8 {
    match ending {
        Ending::Done(command) => conclusion::conclude(&command),
        Ending::Signalled(code) => code,
        Ending::Detached => {
            eprintln!(
                "\nembercell: it runs on; `embercell sandboxes attach {} {}` returns to it",
                sandbox.id, command.id
            );
            0
        }
    }
}

/// Passes input and output, and reconnects if the server restarts.
async fn bridge(sandbox: &Remote<'_>, command: &CommandRecord, mut offset: u64) -> Result<Ending> {
    own_size()?;
    let (keys, mut typed) = mpsc::channel(64);
    let mut signals = StopSignals::catch()?;
    let _raw = RawMode::enter()?;
    let reading = async {
        let mut stdin = tokio::io::stdin();
        let mut bytes = BytesMut::with_capacity(16 << 10);
        while stdin.read_buf(&mut bytes).await? > 0 && bytes[..] != [DETACH_KEY] {
            keys.send(Bytes::copy_from_slice(&bytes)).await?;
            bytes.clear();
        }
        Ok(Ending::Detached)
    };
    let passing = async {
        loop {
            if let Some(command) = bridge_once(sandbox, command, &mut offset, &mut typed).await? {
                return Ok(Ending::Done(command));
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    };
    tokio::select! {
        ending = reading => ending,
        ending = passing => ending,
        code = signals.next() => Ok(Ending::Signalled(code)),
    }
}

/// Passes input and output over one connection. Returns `None` if the connection breaks.
async fn bridge_once(
    sandbox: &Remote<'_>,
    command: &CommandRecord,
    offset: &mut u64,
    typed: &mut mpsc::Receiver<Bytes>,
) -> Result<Option<Box<CommandRecord>>> {
    let request = || {
        let request = sandbox.request(Method::GET, &["commands", &command.id.to_string(), "terminal"]);
        let request = request
            .query(&[("offset", *offset)])
            .header("connection", "upgrade")
            .header("upgrade", "websocket");
        request.header("sec-websocket-version", "13").header("sec-websocket-key", generate_key())
    };
    let connection = sandbox
        .client
        .send_through_outage(request)
        .await?
        .upgrade()
        .await
        .context("cannot open a WebSocket")?;
    let (mut sink, mut source) =
        WebSocketStream::from_raw_socket(connection, Role::Client, None).await.split();
    let mut resizes = signal(SignalKind::window_change())?;
    let sending = async {
        let resize =
            || own_size().map(|size| Message::text(json!(TerminalRequest::Resize(size)).to_string()));
        let mut message = resize()?;
        while sink.send(message).await.is_ok() {
            message = tokio::select! {
                Some(bytes) = typed.recv() => Message::Binary(bytes),
                _ = resizes.recv() => resize()?,
            };
        }
        // The server's last message may still be on its way.
        std::future::pending().await
    };
    let receiving = async {
        let mut stdout = tokio::io::stdout();
        while let Some(Ok(message)) = source.next().await {
            match message {
                Message::Binary(bytes) => {
                    stdout.write_all(&bytes).await?;
                    stdout.flush().await?;
                    *offset += bytes.len() as u64;
                }
                Message::Text(notice) => match serde_json::from_str(&notice) {
                    Ok(TerminalNotice::Done(command)) => return Ok(Some(command)),
                    Ok(TerminalNotice::Error(error)) if error.code != "shutting_down" => {
                        return Err(anyhow!(printable(&error.message, 1000)));
                    }
                    _ => {}
                },
                _ => {}
            }
        }
        Ok(None)
    };
    tokio::select! {
        outcome = receiving => outcome,
        outcome = sending => outcome,
    }
}
