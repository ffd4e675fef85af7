//! A command's output and end, as E2B's stream of events.

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_types::record::{self, Channel};
use embercell_types::sandbox::CommandRecord;
use embercell_vmm_manager::sandboxes::{CommandView, Follower, Session};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::rpc;
use crate::Problem;

pub struct ProcessEvents {
    session: Session,
    view: CommandView,
    offsets: [u64; 2],
    followers: [Follower; 2],
    /// The output sizes when the command ended. Processes that it left running may write for ever.
    ends: Option<[u64; 2]>,
    is_finished: bool,
}

impl ProcessEvents {
    pub fn new(session: Session, view: CommandView, offsets: [u64; 2]) -> Self {
        let followers = [view.join(Channel::Stdout, offsets[0]), view.join(Channel::Stderr, offsets[1])];
        Self { session, view, offsets, followers, ends: None, is_finished: false }
    }

    pub fn respond(mut self, headers: &HeaderMap) -> Response {
        let started = self.view.inspect(|command| command.pid).map(|pid| Ok(json!({"start": {"pid": pid}})));
        let rest = stream::try_unfold(self, async |mut process_events| {
            Ok(process_events.next().await?.map(|event| (event, process_events)))
        });
        let events =
            stream::iter(started).chain(rest).map(|event| event.map(|event| json!({"event": event})));
        rpc::respond(headers, json!({"event": {"keepalive": {}}}), events)
    }

    async fn next(&mut self) -> Result<Option<Value>, Problem> {
        while !self.is_finished {
            let (done, terminal) = self.view.inspect(|command| (command.done, command.terminal));
            if done && self.ends.is_none() {
                self.ends =
                    Some(self.view.inspect(|command| [command.stdout.size_bytes, command.stderr.size_bytes]));
            }
            let mut channels = [(Channel::Stdout, 0), (Channel::Stderr, 1)];
            // The channel that has sent less goes first, so that a flood on one does not hide the other.
            channels.sort_by_key(|(_, index)| self.offsets[*index]);
            for (channel, index) in channels {
                if self.ends.is_some_and(|ends| self.offsets[index] >= ends[index]) {
                    continue;
                }
                let bytes = self.view.read(channel, self.offsets[index]).await?;
                if !bytes.is_empty() {
                    self.offsets[index] += bytes.len() as u64;
                    self.followers[index].reach(self.offsets[index]);
                    let name = if terminal { "pty".to_owned() } else { channel.to_string() };
                    return Ok(Some(json!({"data": {name: STANDARD.encode(bytes)}})));
                }
            }
            if done {
                self.is_finished = true;
                if self.view.inspect(|command| command.state == record::State::Cancelled) {
                    return Err(self.session.until_over().await.into());
                }
                return self.view.inspect(end_of).map(Some);
            }
            tokio::select! {
                biased;
                changed = self.view.changed() => changed?,
                error = self.session.until_over() => return Err(error.into()),
            }
        }
        Ok(None)
    }
}

fn end_of(command: &CommandRecord) -> Result<Value, Problem> {
    let status = match (command.state, command.exit_code, command.signal) {
        (record::State::TimedOut, ..) => return Err(rpc::deadline_exceeded()),
        (_, Some(code), _) => format!("exit status {code}"),
        (record::State::OutOfMemory, ..) => "out of memory".to_owned(),
        (_, _, Some(signal)) => format!("signal {signal}"),

        _ => {
            let why = command.error.as_ref().map_or("it failed", |error| &error.message);
            return Err(Problem::new(StatusCode::BAD_GATEWAY, "sandbox_failed", why));
        }
    };
    let mut end = json!({"exitCode": command.exit_code.map_or(-1, i32::from), "exited": command.exit_code.is_some(), "status": status});
    if command.exit_code != Some(0) {
        end["error"] = status.into();
    }
    Ok(json!({"end": end}))
}
