//! The tools that run things, and how a command is reported to a model.

use std::collections::BTreeMap;

use anyhow::Result;
use embercell_client::{Problem, first_bytes};
use embercell_types::record::{Channel, State};
use embercell_types::request::CommandLine;
use embercell_types::sandbox::{CommandRecord, CommandRequest, SandboxRecord};
use rmcp::model::{CallToolResult, ContentBlock};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::workspace::Workspace;
use crate::cli::sandboxes::Remote;

/// How much of each end of a stream is shown. A model's context is small, and an error is mostly at the end.
const SHOWN_BYTES: u64 = 8 << 10;
const SHOWN_DENIALS: usize = 10;
/// Clients give up on a call after a few minutes.
const USUAL_TIMEOUT_SECONDS: f64 = 120.0;
/// Models write for bash.
const BEST_SHELL: &str = r#"command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1""#;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Code {
    code: String,
    /// The default is python. The image must have its interpreter.
    language: Option<Language>,
    /// The default is 120.
    timeout_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Language {
    Python,
    Bash,
    Javascript,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Shell {
    /// It runs under bash, or under sh if the image has no bash.
    command: String,
    stdin: Option<String>,
    workdir: Option<String>,
    env: Option<BTreeMap<String, String>>,
    /// The default is 120, and none in the background.
    timeout_seconds: Option<f64>,
    /// Return at once with an id for check_command and stop_command. Use it for servers and long jobs.
    background: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    id: Uuid,
    /// Wait up to this long for it to end.
    #[schemars(range(max = 60))]
    wait_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    id: Uuid,
}

impl From<Code> for CommandRequest {
    fn from(Code { code, language, timeout_seconds }: Code) -> Self {
        let (program, flag) = match language {
            None | Some(Language::Python) => ("python3", "-c"),
            Some(Language::Bash) => ("bash", "-c"),
            Some(Language::Javascript) => ("node", "-e"),
        };
        Self {
            command: Some(CommandLine::Argv(vec![program.into(), flag.into(), code])),
            timeout_seconds: timeout_seconds.or(Some(USUAL_TIMEOUT_SECONDS)),
            ..Self::default()
        }
    }
}

impl From<Shell> for CommandRequest {
    fn from(Shell { command, stdin, workdir, env, timeout_seconds, background }: Shell) -> Self {
        let timeout_seconds = timeout_seconds.or((background != Some(true)).then_some(USUAL_TIMEOUT_SECONDS));
        let command =
            Some(CommandLine::Argv(["/bin/sh", "-c", BEST_SHELL, "sh", &command].map(String::from).into()));
        Self { command, stdin, workdir, env, timeout_seconds, background, ..Self::default() }
    }
}

pub async fn run(
    workspace: &Workspace,
    request: CommandRequest,
    cancel: &CancellationToken,
) -> Result<CallToolResult> {
    let sandbox = workspace.open().await?;
    let work = async {
        let command = sandbox.start(&request).await?;
        if command.background {
            return report(&sandbox, command).await;
        }
        match cancel.run_until_cancelled(sandbox.until_done(command.id)).await {
            Some(done) => report(&sandbox, done?).await,
            None => kill(&sandbox, command.id).await,
        }
    };
    workspace.forget_if_ended(&sandbox, work.await).await
}

pub async fn check(workspace: &Workspace, Check { id, wait_seconds }: Check) -> Result<CallToolResult> {
    let sandbox = workspace.open().await?;
    let wait = wait_seconds.unwrap_or(0.0).clamp(0.0, 60.0).to_string();
    let work = async { report(&sandbox, sandbox.command(&id.to_string(), &wait).await?).await };
    workspace.forget_if_ended(&sandbox, work.await).await
}

pub async fn stop(workspace: &Workspace, Stop { id }: Stop) -> Result<CallToolResult> {
    let sandbox = workspace.open().await?;
    let killed = kill(&sandbox, id).await.map(|result| CallToolResult::success(result.content));
    workspace.forget_if_ended(&sandbox, killed).await
}

async fn kill(sandbox: &Remote<'_>, id: Uuid) -> Result<CallToolResult> {
    // This call waits for a server that is restarting, which the call that sends a signal does not.
    sandbox.command(&id.to_string(), "0").await?;
    match sandbox.signal(&id.to_string(), "SIGKILL").await {
        Err(error) if !Problem::is(&error, "command_ended") => Err(error),
        _ => report(sandbox, sandbox.command(&id.to_string(), "60").await?).await,
    }
}

async fn report(sandbox: &Remote<'_>, command: CommandRecord) -> Result<CallToolResult> {
    let mut parts = vec![excerpt(sandbox, &command, Channel::Stdout).await?];
    if command.stderr.size_bytes > 0 {
        parts.push(format!("[stderr]\n{}", excerpt(sandbox, &command, Channel::Stderr).await?));
    }
    parts.push(format!("[{}]", verdict(&command)));
    let has_failed = command.done && command.state != State::Succeeded;
    if has_failed {
        parts.extend(denials(&sandbox.get(&[], &[]).await?));
    }
    let lines =
        parts.iter().filter(|part| !part.is_empty()).map(|part| part.strip_suffix('\n').unwrap_or(part));
    let content = vec![ContentBlock::text(Vec::from_iter(lines).join("\n"))];
    Ok(if has_failed { CallToolResult::error(content) } else { CallToolResult::success(content) })
}

fn verdict(command: &CommandRecord) -> String {
    match (command.state, &command.error, command.exit_code, command.signal) {
        (_, Some(error), ..) => error.message.clone(),
        (State::Running, ..) => format!("running, with the id {}", command.id),
        (State::Succeeded | State::Failed, _, Some(code), _) => format!("exit code {code}"),
        (State::Failed, _, _, Some(signal)) => format!("killed by signal {signal}"),
        (state, ..) => state.to_string().replace('_', " "),
    }
}

/// Describes the denied connections, so that the model stops trying and can ask its user.
fn denials(sandbox: &SandboxRecord) -> Option<String> {
    let rows = sandbox.egress.ledger.denied.iter().rev().take(SHOWN_DENIALS);
    let hosts = Vec::from_iter(rows.map(|row| match row.port {
        Some(port) => format!("{}:{port}", row.host),
        None => row.host.clone(),
    }));
    (!hosts.is_empty()).then(|| format!("[the sandbox's policy has so far denied: {}]", hosts.join(", ")))
}

/// All of a short stream, and both ends of a long one.
async fn excerpt(sandbox: &Remote<'_>, command: &CommandRecord, channel: Channel) -> Result<String> {
    let output = command.output(channel);
    let id = command.id.to_string();
    let name = channel.to_string();
    let kept = output.size_bytes.saturating_sub(output.first_offset);
    let head = &output.preview[..output.preview.floor_char_boundary(SHOWN_BYTES as usize)];
    if kept <= SHOWN_BYTES {
        return Ok(output.preview.clone());
    }
    let (head, length) = if kept <= 2 * SHOWN_BYTES { ("", kept) } else { (head, SHOWN_BYTES) };
    let offset = (output.size_bytes - length).to_string();
    let response = sandbox.read(&["commands", &id, &name], &[("offset", &offset)]).await?;
    let tail = String::from_utf8_lossy(&first_bytes(response, length as usize).await?).into_owned();
    Ok(match head {
        "" => tail,
        _ => format!("{head}\n[… {} bytes are left out …]\n{tail}", output.size_bytes - 2 * SHOWN_BYTES),
    })
}
