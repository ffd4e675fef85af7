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

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::error::Category;
use tokio::time::{Instant, timeout_at};

use crate::Problem;
use crate::json_bounds::{self, Excess, MAX_DEPTH, MAX_VALUES};

const MAX_JSON_MIB: u64 = 16;
/// The limit on the total size of the JSON bodies that one tenant is still sending.
const MAX_BUFFERED_MIB: u32 = 256;
const SLOWEST_BYTES_PER_SECOND: f64 = 1024.0;

/// The limits on request bodies, which all routers share.
#[derive(Clone)]
pub struct BodyLimits {
    /// How many bytes of JSON each tenant has in memory.
    buffered: Arc<Mutex<BTreeMap<String, usize>>>,
    /// How long a body may pause.
    idle: Duration,
}

/// One body's bytes, which count against its tenant for as long as it lasts.
pub struct Buffer {
    limits: BodyLimits,
    tenant: String,
    bytes: BytesMut,
}

impl BodyLimits {
    pub fn new(idle: Duration) -> Self {
        Self { buffered: Arc::default(), idle }
    }

    fn tenants(&self) -> MutexGuard<'_, BTreeMap<String, usize>> {
        self.buffered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Buffer {
    pub fn append(&mut self, chunk: &[u8]) -> Result<(), Problem> {
        check_length((self.bytes.len() + chunk.len()) as u64)?;
        {
            let mut tenants = self.limits.tenants();
            let held = tenants.entry(self.tenant.clone()).or_default();
            if *held + chunk.len() > (MAX_BUFFERED_MIB as usize) << 20 {
                return Err(Error::OverQuota { name: "arriving_json_mib", quota: MAX_BUFFERED_MIB }.into());
            }
            *held += chunk.len();
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The bytes that `take` removes from the front no longer count against the tenant.
    pub fn consume<T>(&mut self, take: impl FnOnce(&mut BytesMut) -> T) -> T {
        let before = self.bytes.len();
        let taken = take(&mut self.bytes);
        self.refund(before - self.bytes.len());
        if self.bytes.len() < before / 2 {
            // Without a copy, the remaining bytes would keep the whole allocation alive.
            self.bytes = BytesMut::from(&self.bytes[..]);
        }
        taken
    }

    fn refund(&self, bytes: usize) {
        if let Some(held) = self.limits.tenants().get_mut(&self.tenant) {
            *held -= bytes;
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.refund(self.bytes.len());
    }
}

pub struct Payload {
    body: Body,
    buffer: Buffer,
}

impl<S: Send + Sync> FromRequest<S> for Payload {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let found = request.extensions().get::<BodyLimits>().zip(request.extensions().get::<Caller>());
        let (limits, caller) = found.ok_or_else(Problem::no_route)?;
        let buffer =
            Buffer { limits: limits.clone(), tenant: caller.key.tenant.clone(), bytes: BytesMut::new() };
        Ok(Self { body: request.into_body(), buffer })
    }
}

impl Payload {
    /// Returns the Content-Length, or zero if there is none.
    pub fn announced_bytes(&self) -> u64 {
        self.body.size_hint().lower()
    }

    /// Returns the body with no deadline. The caller must end the wait by other means.
    pub fn chunks_without_deadline(self) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
        self.chunks_and_buffer().0
    }

    pub fn chunks_and_buffer(self) -> (impl Stream<Item = io::Result<Bytes>> + Unpin, Buffer) {
        (self.body.into_data_stream().map_err(io::Error::other), self.buffer)
    }

    pub fn chunks(self) -> impl Stream<Item = io::Result<Bytes>> {
        paced(self.body, self.buffer.limits.idle)
    }

    /// Parses JSON whatever the content type says, because `curl -d` labels JSON as a form.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, Problem> {
        self.read(parse).await
    }

    pub async fn optional_json<T: DeserializeOwned>(self) -> Result<T, Problem> {
        Ok(self.read(OptionalJsonBody::parse).await?.0)
    }

    /// Reads the whole body, within the size limit for JSON, and gives it to `parse`.
    pub async fn read<T>(self, parse: impl FnOnce(&[u8]) -> Result<T, Problem>) -> Result<T, Problem> {
        parse(&self.whole().await?)
    }

    /// The bytes count against the tenant for as long as they are kept.
    pub async fn whole(self) -> Result<Bytes, Problem> {
        check_length(self.announced_bytes())?;
        let mut buffer = self.buffer;
        let mut chunks = std::pin::pin!(paced(self.body, buffer.limits.idle));
        while let Some(chunk) = chunks.next().await {
            buffer.append(&chunk.map_err(Error::BodyBroken)?)?;
        }
        Ok(Bytes::from_owner(buffer))
    }
}

/// A body may spend `idle` waiting. Each byte earns a little of that back, so a trickle times out too.
fn paced(body: Body, idle: Duration) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold((body.into_data_stream(), idle), move |(mut body, allowance)| async move {
        let deadline = Instant::now() + allowance;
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

/// A JSON request body. One that is not required may be left out, which means the same as `{}`.
pub struct JsonBody<T, const IS_REQUIRED: bool = true>(pub T);

pub type OptionalJsonBody<T> = JsonBody<T, false>;

impl<T: DeserializeOwned, const IS_REQUIRED: bool> JsonBody<T, IS_REQUIRED> {
    pub fn parse(bytes: &[u8]) -> Result<Self, Problem> {
        parse(if bytes.is_empty() && !IS_REQUIRED { b"{}" } else { bytes }).map(Self)
    }
}

impl<S: Send + Sync, T: DeserializeOwned, const IS_REQUIRED: bool> FromRequest<S>
    for JsonBody<T, IS_REQUIRED>
{
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        Payload::from_request(request, state).await?.read(Self::parse).await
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
        let field = error.path().to_string();
        let cause = error.inner();
        match cause.classify() {
            // serde quotes the value that it did not expect, and these values may be secret.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_that_is_kept_counts_against_its_tenant_until_it_is_dropped() {
        let limits = BodyLimits::new(Duration::from_secs(60));
        let request = Request::builder().extension(limits.clone()).extension(Caller::host());
        let payload = Payload::from_request(request.body(Body::from("12345")).unwrap(), &()).await.unwrap();
        let held = || limits.tenants().values().sum::<usize>();

        let bytes = payload.whole().await.unwrap();
        assert_eq!(held(), 5);
        drop(bytes);
        assert_eq!(held(), 0);
    }
}
