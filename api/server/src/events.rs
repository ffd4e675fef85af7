//! A task as server-sent events. An event's id is the reader's place, so the server keeps none.

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use embercell_policy::Caller;
use embercell_types::record::{self, Channel};
use embercell_types::text::decode_whole_characters;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::task::TaskView;
use futures_util::stream;
use serde_json::{Value, json};

use crate::query::{Query, Target};
use crate::{App, Problem};

/// The id of the last event.
const DONE: &str = "done";

#[derive(Default)]
struct Place {
    attempt: u32,
    stdout: u64,
    stderr: u64,
}

impl Place {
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
    place: Place,
    announced: Option<record::State>,
    /// They swap after each event, so that a flood on one does not hide the other.
    channels: [Channel; 2],
    finished: bool,
}

pub async fn follow(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    query.finish()?;
    let view = service.task(&caller, target.id).await?;
    let place = match headers.get("last-event-id").map(|id| id.to_str().unwrap_or("?")) {
        None | Some("") => Place::default(),
        // This status tells a browser to stop reconnecting.
        Some(DONE) => return Ok(StatusCode::NO_CONTENT.into_response()),
        Some(id) => {
            Place::parse(id).ok_or_else(|| Problem::invalid("Last-Event-ID", "is not the id of an event"))?
        }
    };
    let follower = Follower {
        view,
        place,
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
            if attempt != self.place.attempt {
                (self.place, self.announced) = (Place { attempt, ..Place::default() }, None);
            }
            if !done && self.announced.replace(state) != Some(state) {
                return Ok(Some(self.place.event("state", &json!({"state": state, "attempt": attempt}))));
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
            let offset = *self.place.offset(channel);
            let bytes = self.view.read(channel, self.place.attempt, offset).await?;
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
                *self.place.offset(channel) += length as u64;
                self.channels.reverse();
                return Ok(Some(self.place.event(&channel.to_string(), &data)));
            }
        }
        Ok(None)
    }
}
