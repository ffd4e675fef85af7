//! Request bodies, bounded in size and in time.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use bytes::Bytes;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::request::Object;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use super::Problem;

const MAX_JSON_MIB: usize = 16;
const IDLE_DEADLINE: Duration = Duration::from_secs(60);

/// For a body that something else puts an end to.
pub fn unhurried(body: Body) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
    body.into_data_stream().map_err(io::Error::other)
}

pub fn chunks(body: Body) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold(unhurried(body), async |mut body| {
        let chunk = tokio::time::timeout(IDLE_DEADLINE, body.try_next()).await??;
        Ok(chunk.map(|chunk| (chunk, body)))
    })
}

/// Whatever the content type says: `curl -d` calls JSON a form.
pub async fn json<T: DeserializeOwned>(body: Body) -> Result<T, Problem> {
    let (mut chunks, mut bytes) = (std::pin::pin!(chunks(body)), Vec::new());
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(Error::BodyBroken)?);
        if bytes.len() > MAX_JSON_MIB << 20 {
            let detail =
                format!("the body is larger than {MAX_JSON_MIB} MiB; send big inputs to /v1/uploads");
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", detail));
        }
    }
    parse(&bytes)
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let malformed = |why: &dyn std::fmt::Display| {
        Problem::new(
            StatusCode::BAD_REQUEST,
            "malformed_json",
            format!("the body must be one JSON object: {why}"),
        )
    };
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| malformed(&"it is not UTF-8 text"))?.trim_start_matches('\u{feff}');
    let mut reader = serde_json::Deserializer::from_str(text);
    let Object(value) = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let (field, cause) = (error.path().to_string(), error.inner());
        match cause.classify() {
            // serde quotes the value that it did not expect, and these are never to be returned.
            Category::Data
                if field.split('.').take(2).any(|part| part == "env")
                    && !field.starts_with("labels.")
                    && !field.starts_with("secrets.") =>
            {
                Problem::invalid(field, "`env` must be an object whose values are strings")
            }
            Category::Data if field.starts_with("credentials") => {
                Problem::invalid(field, "`credentials` must have a `username` and a `password`, both strings")
            }
            Category::Data if field == "value" => Problem::invalid(field, "must be a string"),
            Category::Data if field != "." => Problem::invalid(field, cause),
            Category::Data if text.trim_start().starts_with('"') => malformed(&"it is a string"),
            _ if field == "." || field == "?" => malformed(cause),
            _ => malformed(&format_args!("{cause}, in {field}")),
        }
    })?;
    reader.end().map_err(|error| malformed(&error))?;
    Ok(value)
}
