//! A command in a sandbox that behaves like a local one.

use std::io::{self, Write};
use std::pin::pin;

use anyhow::Result;
use embercell_client::Problem;
use embercell_types::record::Channel;
use embercell_types::sandbox::{CommandRecord, CommandRequest};
use embercell_types::text::printable;
use reqwest::Method;
use tokio::io::AsyncWrite;

use super::args::Exec;
use super::conclusion::conclude;
use super::remote::Remote;
use super::terminal;
use crate::cli::stdin::{self, Input};
use crate::cli::table;
use crate::signals::{StopSignals, TERMINATED};

pub async fn run(sandbox: &Remote<'_>, args: Exec, json: bool) -> Result<u8> {
    let request = CommandRequest {
        stdin_open: Some(!args.no_stdin),
        // There is no timeout by default, as with a local command.
        timeout_seconds: args.timeout.or(Some(0.0)),
        background: Some(args.background),
        ..args.setting.request(args.command)?
    };
    let mut signals = StopSignals::catch()?;
    let command = sandbox.start(&request).await?;
    let id = command.id.to_string();
    if args.background {
        if json { table::print_json(&command) } else { writeln!(io::stdout(), "{id}") }?;
        return Ok(if command.done { conclude(&command) } else { 0 });
    }
    let mut attending = pin!(attend(sandbox, &command, Input::Whole, json));
    let first = tokio::select! {
        outcome = &mut attending => {
            if outcome.is_err() {
                let _ = sandbox.signal(&id, "SIGKILL").await;
            }
            return outcome;
        }
        code = signals.next() => code,
    };
    // The command gets the signal too, and is killed at a second signal.
    let _ = sandbox.signal(&id, if first == TERMINATED { "SIGTERM" } else { "SIGINT" }).await;
    tokio::select! {
        outcome = attending => outcome,
        code = signals.next() => sandbox.signal(&id, "SIGKILL").await.map(|()| code),
    }
}

/// A terminal shows its last output again. Any other command goes on from where it is.
pub async fn attach(sandbox: &Remote<'_>, name: &str) -> Result<u8> {
    let mut command = sandbox.command(name, "0").await?;
    if command.terminal {
        return terminal::attach(sandbox, &command).await;
    }
    (command.stdout.first_offset, command.stderr.first_offset) =
        (command.stdout.size_bytes, command.stderr.size_bytes);
    attend(sandbox, &command, Input::Shared, false).await
}

async fn attend(sandbox: &Remote<'_>, command: &CommandRecord, input: Input, json: bool) -> Result<u8> {
    let id = command.id.to_string();
    let route = ["sandboxes", &sandbox.id, "commands", &id];
    // If our input ends and does not close the command's input, we detach.
    let feeding = async {
        stdin::forward(sandbox.client, &route, input).await?;
        match input == Input::Shared && !sandbox.command(&id, "0").await?.done {
            true => Ok(0),
            false => std::future::pending().await,
        }
    };
    tokio::select! {
        biased;
        code = until_done(sandbox, command, json) => code,
        outcome = feeding, if command.stdin_open => outcome,
    }
}

async fn until_done(sandbox: &Remote<'_>, command: &CommandRecord, json: bool) -> Result<u8> {
    if !json {
        copy_output(sandbox, command, true).await?;
    }
    let command = sandbox.until_done(command.id).await?;
    json.then(|| table::print_json(&command)).transpose()?;
    Ok(conclude(&command))
}

/// Prints a command's output, and says if some of it was dropped.
pub async fn show_output(sandbox: &Remote<'_>, name: &str, follow: bool) -> Result<()> {
    let command = sandbox.command(name, "0").await?;
    for channel in [Channel::Stdout, Channel::Stderr] {
        if let dropped @ 1.. = command.output(channel).first_offset {
            eprintln!("embercell: the first {dropped} bytes of its {channel} are no longer kept");
        }
    }
    if let Some(error) = &command.error {
        eprintln!("embercell: {}", printable(&error.message, 2000));
    }
    copy_output(sandbox, &command, follow).await
}

/// Copies the output, from the earliest offsets that `command` still has.
async fn copy_output(sandbox: &Remote<'_>, command: &CommandRecord, follow: bool) -> Result<()> {
    let stdout = copy_channel(sandbox, command, Channel::Stdout, follow, tokio::io::stdout());
    let stderr = copy_channel(sandbox, command, Channel::Stderr, follow, tokio::io::stderr());
    tokio::try_join!(stdout, stderr).map(drop)
}

async fn copy_channel(
    sandbox: &Remote<'_>,
    command: &CommandRecord,
    channel: Channel,
    follow: bool,
    sink: impl AsyncWrite + Unpin,
) -> Result<()> {
    let id = command.id.to_string();
    let name = channel.to_string();
    let mut offset = command.output(channel).first_offset;
    let request = || sandbox.request(Method::GET, &["commands", &id, &name]).query(&[("follow", follow)]);
    match sandbox.client.copy_stream(request, &mut offset, sink).await {
        Err(error) if Problem::is(&error, "output_dropped") => {
            Err(error.context(format!("its {channel} came faster than it was read")))
        }
        outcome => outcome,
    }
}
