//! A task as server-sent events. An event's id is the reader's position in the output, so the server keeps no state for it.

use std::convert::Infallible;
use std::sync::Arc;

use aide::OperationInput;
use aide::generate::GenContext;
use aide::openapi::Operation;
use aide::operation::ParamLocation;
use axum::Extension;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_policy::Caller;
use embercell_types::record::{self, Channel};
use embercell_types::text::decode_whole_characters;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::tasks::TaskView;
use futures_util::stream;
use schemars::json_schema;
use serde_json::{Value, json};

use super::content::{EVENTS, describe_parameters};
use super::routes::Routes;
use crate::query::Target;
use crate::{App, Problem};

/// The id of the last event.
const DONE: &str = "done";

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/v1/tasks/{id}/events", follow)
        .named("follow_events", "Follow a task as server-sent events")
        .responds(200, Some(EVENTS))
        .responds(204, None)
}

struct LastEventId(Option<String>);

impl<S: Send + Sync> FromRequestParts<S> for LastEventId {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(parts.headers.get("last-event-id").map(|id| String::from_utf8_lossy(id.as_bytes()).into())))
    }
}

impl OperationInput for LastEventId {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        let schema = json_schema!({"properties": {"Last-Event-ID": {"type": "string"}}});
        describe_parameters(context, operation, ParamLocation::Header, schema);
    }
}

#[derive(Default)]
struct Position {
    attempt: u32,
    stdout: u64,
    stderr: u64,
}

impl Position {
    fn parse(id: &str) -> Option<Self> {
        let [attempt, stdout, stderr] = id.split('-').collect::<Vec<_>>()[..] else { return None };
        Some(Self {
            attempt: attempt.parse().ok()?,
            stdout: stdout.parse().ok()?,
            stderr: stderr.parse().ok()?,
        })
    }

    fn offset(&mut self, channel: Channel) -> &mut u64 {
        match channel {
            Channel::Stdout => &mut self.stdout,
            Channel::Stderr => &mut self.stderr,
        }
    }

    fn event(&self, name: &str, data: &Value) -> Event {
        let Self { attempt, stdout, stderr } = self;
        Event::default().id(format!("{attempt}-{stdout}-{stderr}")).event(name).data(data.to_string())
    }
}

struct Follower {
    view: TaskView,
    position: Position,
    announced: Option<record::State>,
    /// The channels swap after each event, so that a flood on one does not hide the other.
    channels: [Channel; 2],
    finished: bool,
}

async fn follow(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    LastEventId(last_id): LastEventId,
) -> Result<Response, Problem> {
    let view = daemon.tasks.get(&caller, target.id).await?;
    let position = match last_id.as_deref() {
        None | Some("") => Position::default(),
        // This status tells a browser to stop reconnecting.
        Some(DONE) => return Ok(StatusCode::NO_CONTENT.into_response()),
        Some(id) => Position::parse(id)
            .ok_or_else(|| Problem::invalid("Last-Event-ID", "is not the id of an event"))?,
    };
    let follower = Follower {
        view,
        position,
        announced: None,
        channels: [Channel::Stdout, Channel::Stderr],
        finished: false,
    };
    let events = stream::try_unfold(follower, async |mut follower| {
        Ok::<_, Error>(follower.next().await?.map(|event| (event, follower)))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

impl Follower {
    async fn next(&mut self) -> Result<Option<Event>, Error> {
        while !self.finished {
            let (attempt, state, done) = self.view.inspect(|task| (task.attempt, task.state, task.done));
            if attempt != self.position.attempt {
                (self.position, self.announced) = (Position { attempt, ..Position::default() }, None);
            }
            if !done && self.announced.replace(state) != Some(state) {
                return Ok(Some(self.position.event("state", &json!({"state": state, "attempt": attempt}))));
            }
            match self.output_event(done).await {
                Ok(Some(event)) => return Ok(Some(event)),
                Ok(None) if done => {
                    self.finished = true;
                    return Ok(Some(
                        Event::default().id(DONE).event("done").data(json!(self.view.current()).to_string()),
                    ));
                }
                Ok(None) => self.view.changed().await?,
                Err(Error::Retried) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn output_event(&mut self, done: bool) -> Result<Option<Event>, Error> {
        for channel in self.channels {
            let offset = *self.position.offset(channel);
            let bytes = self.view.read(channel, self.position.attempt, offset).await?;
            let (text, length) = match decode_whole_characters(&bytes) {
                // The rest of this character will never come.
                (_, 0) if done => (String::from_utf8_lossy(&bytes).into_owned(), bytes.len()),
                decoded => decoded,
            };
            if length > 0 {
                let mut data = json!({"offset": offset, "text": text});
                if text.as_bytes() != &bytes[..length] {
                    data["base64"] = STANDARD.encode(&bytes[..length]).into();
                }
                *self.position.offset(channel) += length as u64;
                self.channels.reverse();
                return Ok(Some(self.position.event(&channel.to_string(), &data)));
            }
        }
        Ok(None)
    }
}
