//! Request bodies, bounded in size and in time.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use bytes::{Bytes, BytesMut};
use embercell_policy::Caller;
use embercell_types::request::Object;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::task::Service;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::error::Category;
use tokio::time::{Instant, timeout_at};

use crate::Problem;
use crate::json_bounds::{self, Excess, MAX_DEPTH, MAX_VALUES};

const MAX_JSON_MIB: u64 = 16;
/// Of all the JSON bodies that one tenant is still sending.
const MAX_ARRIVING_MIB: u32 = 256;
const SLOWEST_BYTES_PER_SECOND: f64 = 1024.0;

/// How many bytes of JSON each tenant has in memory.
#[derive(Clone, Default)]
pub struct Arriving(Arc<Mutex<BTreeMap<String, usize>>>);

/// One body's bytes, which count against its tenant for as long as it lasts.
pub struct Buffer {
    arriving: Arriving,
    tenant: String,
    bytes: BytesMut,
}

impl Arriving {
    fn tenants(&self) -> MutexGuard<'_, BTreeMap<String, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Buffer {
    pub fn append(&mut self, chunk: &[u8]) -> Result<(), Problem> {
        check_length((self.bytes.len() + chunk.len()) as u64)?;
        {
            let mut tenants = self.arriving.tenants();
            let held = tenants.entry(self.tenant.clone()).or_default();
            if *held + chunk.len() > (MAX_ARRIVING_MIB as usize) << 20 {
                return Err(Error::OverQuota { name: "arriving_json_mib", quota: MAX_ARRIVING_MIB }.into());
            }
            *held += chunk.len();
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// What `take` removes from the front no longer counts.
    pub fn consume<T>(&mut self, take: impl FnOnce(&mut BytesMut) -> T) -> T {
        let (before, taken) = (self.bytes.len(), take(&mut self.bytes));
        self.refund(before - self.bytes.len());
        if self.bytes.len() < before / 2 {
            // The rest would keep all of the memory.
            self.bytes = BytesMut::from(&self.bytes[..]);
        }
        taken
    }

    fn refund(&self, bytes: usize) {
        if let Some(held) = self.arriving.tenants().get_mut(&self.tenant) {
            *held -= bytes;
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.refund(self.bytes.len());
    }
}

pub struct Payload {
    body: Body,
    idle: Duration,
    buffer: Buffer,
}

impl FromRequest<Arc<Service>> for Payload {
    type Rejection = Problem;

    async fn from_request(request: Request, service: &Arc<Service>) -> Result<Self, Problem> {
        let found = request.extensions().get::<Arriving>().zip(request.extensions().get::<Caller>());
        let (arriving, caller) = found.ok_or_else(Problem::no_route)?;
        let buffer =
            Buffer { arriving: arriving.clone(), tenant: caller.key.tenant.clone(), bytes: BytesMut::new() };
        Ok(Self { body: request.into_body(), idle: service.config().http.idle(), buffer })
    }
}

impl Payload {
    /// Zero if it has no Content-Length.
    pub fn announced_bytes(&self) -> u64 {
        self.body.size_hint().lower()
    }

    /// For a body that something else puts an end to.
    pub fn unhurried(self) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
        self.unhurried_with_buffer().0
    }

    pub fn unhurried_with_buffer(self) -> (impl Stream<Item = io::Result<Bytes>> + Unpin, Buffer) {
        (self.body.into_data_stream().map_err(io::Error::other), self.buffer)
    }

    pub fn chunks(self) -> impl Stream<Item = io::Result<Bytes>> {
        paced(self.body, self.idle)
    }

    /// Whatever the content type says: `curl -d` calls JSON a form.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, Problem> {
        self.read(parse).await
    }

    /// No body means the same as an empty object.
    pub async fn optional_json<T: DeserializeOwned>(self) -> Result<T, Problem> {
        self.read(|bytes| parse(if bytes.is_empty() { b"{}" } else { bytes })).await
    }

    /// For a body that is no larger than JSON may be.
    pub async fn read<T>(self, understand: impl FnOnce(&[u8]) -> Result<T, Problem>) -> Result<T, Problem> {
        check_length(self.announced_bytes())?;
        let (mut chunks, mut buffer) = (std::pin::pin!(paced(self.body, self.idle)), self.buffer);
        while let Some(chunk) = chunks.next().await {
            buffer.append(&chunk.map_err(Error::BodyBroken)?)?;
        }
        understand(&buffer.bytes)
    }
}

/// It has `idle` to wait with. Each byte earns a little of that back, so a trickle runs out too.
fn paced(body: Body, idle: Duration) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold((body.into_data_stream(), idle), move |(mut body, patience)| async move {
        let deadline = Instant::now() + patience;
        let chunk = timeout_at(deadline, body.try_next()).await?.map_err(io::Error::other)?;
        Ok(chunk.map(|chunk| {
            let earned = Duration::from_secs_f64(chunk.len() as f64 / SLOWEST_BYTES_PER_SECOND);
            (chunk, (body, idle.min(deadline.duration_since(Instant::now()) + earned)))
        }))
    })
}

fn too_large(how: impl std::fmt::Display) -> Problem {
    let detail = format!("the body {how}; send big inputs to /v1/uploads");
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", detail)
}

fn check_length(bytes: u64) -> Result<(), Problem> {
    if bytes > MAX_JSON_MIB << 20 {
        Err(too_large(format_args!("is larger than {MAX_JSON_MIB} MiB")))
    } else {
        Ok(())
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let malformed = |why: &dyn std::fmt::Display| {
        Problem::new(
            StatusCode::BAD_REQUEST,
            "malformed_json",
            format!("the body must be one JSON object: {why}"),
        )
    };
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| malformed(&"it is not UTF-8 text"))?.trim_start_matches('\u{feff}');
    json_bounds::check(bytes).map_err(|excess| match excess {
        Excess::Depth => malformed(&format_args!("it nests deeper than {MAX_DEPTH}")),
        Excess::Values => too_large(format_args!("has more than {MAX_VALUES} values")),
    })?;
    let mut reader = serde_json::Deserializer::from_str(text);
    let Object(value) = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let (field, cause) = (error.path().to_string(), error.inner());
        match cause.classify() {
            // serde quotes the value that it did not expect, and these are never to be returned.
            Category::Data
                if field.split('.').take(2).any(|part| matches!(part, "env" | "envs" | "envVars"))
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
