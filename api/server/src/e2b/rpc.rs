//! The Connect protocol with JSON.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::errors::{error_response, replace, rpc_error};
use super::frames::{self, LAST};
use crate::query::header;
use crate::{Payload, Problem, body};

pub const STREAM_TYPE: &str = "application/connect+json";
const USUAL_KEEPALIVE_SECONDS: u64 = 50;

fn frame(flags: u8, message: &Value) -> Bytes {
    frames::encode(flags, message.to_string().as_bytes())
}

pub fn last_frame(outcome: Result<(), Problem>) -> Bytes {
    frame(LAST, &outcome.map_or_else(|problem| json!({"error": rpc_error(&problem).1}), |()| json!({})))
}

fn malformed(why: &str) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "malformed_json", why)
}

/// Takes one message off the front of `buffer`, if a whole one is there.
pub fn take_message<T: DeserializeOwned>(buffer: &mut BytesMut) -> Result<Option<T>, Problem> {
    frames::take(buffer).map_err(malformed)?.map(|message| body::parse(&message)).transpose()
}

pub fn cut_short() -> Problem {
    malformed("the body ends in the middle of a frame")
}

/// The request of a call that is answered with a stream.
pub async fn only_message<T: DeserializeOwned>(body: Payload) -> Result<T, Problem> {
    body.read(|bytes| take_message(&mut BytesMut::from(bytes))?.ok_or_else(cut_short)).await
}

/// Returns the caller's timeout, if it set one.
pub fn time_allowed(headers: &HeaderMap) -> Option<Duration> {
    let milliseconds = header(headers, "connect-timeout-ms")?.parse::<u64>().ok();
    milliseconds.filter(|time| *time > 0).map(|time| Duration::from_millis(time.min(9_999_999_999)))
}

pub fn deadline_exceeded() -> Problem {
    Problem::new(StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded", "the call's timeout has passed")
}

/// Sends `keepalive` whenever there has been no message for a while.
pub fn respond(
    headers: &HeaderMap,
    keepalive: Value,
    messages: impl Stream<Item = Result<Value, Problem>> + Send + 'static,
) -> Response {
    let seconds = header(headers, "keepalive-ping-interval").and_then(|seconds| seconds.parse().ok());
    let quiet = Duration::from_secs(seconds.unwrap_or(USUAL_KEEPALIVE_SECONDS).clamp(1, 3600));
    let deadline = time_allowed(headers).map(|time| Instant::now() + time);
    let keepalive = frame(0, &keepalive);
    let frames = stream::unfold(Some(Box::pin(messages)), move |messages| {
        let keepalive = keepalive.clone();
        let ping_at = Instant::now() + quiet;
        async move {
            let mut messages = messages?;
            let next =
                timeout_at(deadline.map_or(ping_at, |deadline| deadline.min(ping_at)), messages.next()).await;
            Some(match next {
                Ok(Some(Ok(message))) => (frame(0, &message), Some(messages)),
                Ok(last) => (last_frame(last.transpose().map(drop)), None),
                Err(_) if deadline.is_some_and(|deadline| deadline <= ping_at) => {
                    (last_frame(Err(deadline_exceeded())), None)
                }
                Err(_) => (keepalive, Some(messages)),
            })
        }
    });
    ([(CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

/// The answer to a stream of requests.
pub fn respond_once(message: &Value) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], [frame(0, message), last_frame(Ok(()))].concat()).into_response()
}

pub async fn format_errors(request: Request, next: Next) -> Response {
    let is_stream = request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == STREAM_TYPE);
    let is_plain_http = !request.uri().path().contains('.');
    let response = next.run(request).await;
    let Some(problem) = response.extensions().get::<Problem>().cloned() else { return response };
    if is_stream {
        return replace(response, ([(CONTENT_TYPE, STREAM_TYPE)], last_frame(Err(problem))));
    }
    let (status, mut body) = rpc_error(&problem);
    if is_plain_http {
        body["code"] = status.as_u16().into();
    }
    replace(response, error_response(&problem, (status, body)))
}
