//! `/files`: downloads and uploads of files.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::http::HeaderMap;
use axum::response::Response;
use bytes::Bytes;
use embercell_types::sandbox::FileEntry;
use embercell_vmm_manager::error::Error;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};

use super::access::Guest;
use super::filesystem::{METADATA_PREFIX, metadata_of, name_of};
use super::unsupported::unsupported;
use crate::attachment::attachment;
use crate::query::{Query, header};
use crate::{Payload, Problem};

const MAX_PARTS: usize = 10_000;
/// The parser keeps all that it has not yet understood, so a body with no boundary must be cut off.
const MAX_UNPARSED_BYTES: usize = 4 << 20;

type Content = BoxStream<'static, io::Result<Bytes>>;

#[derive(Deserialize)]
pub struct Location {
    username: Option<String>,
    path: Option<String>,
}

impl Location {
    /// Makes `guest` act as the user in the query, which a signature covers. Returns the path.
    fn apply(self, guest: &mut Guest) -> Option<String> {
        guest.user = self.username.filter(|user| !user.is_empty());
        self.path.filter(|path| !path.is_empty())
    }
}

fn no_path() -> Problem {
    Problem::invalid("path", "is required")
}

pub async fn download(mut guest: Guest, Query(location): Query<Location>) -> Result<Response, Problem> {
    let path = location.apply(&mut guest).ok_or_else(no_path)?;
    let (entry, content) = guest.files()?.read(&guest.resolve(&path)?, 0).await?;
    Ok(attachment(name_of(&entry), Body::from_stream(content)))
}

fn written(entry: &FileEntry) -> Value {
    json!({"name": name_of(entry), "type": "file", "path": entry.path, "metadata": metadata_of(entry)})
}

pub async fn upload(
    mut guest: Guest,
    Query(location): Query<Location>,
    headers: HeaderMap,
    body: Payload,
) -> Result<Json<Vec<Value>>, Problem> {
    let path = location.apply(&mut guest);
    let files = guest.files()?;
    let metadata = headers.iter().filter_map(|(name, value)| {
        Some((
            format!("{METADATA_PREFIX}{}", name.as_str().strip_prefix("x-metadata-")?),
            value.to_str().ok()?.to_owned(),
        ))
    });
    let metadata: BTreeMap<_, _> = metadata.collect();
    let content = match header(&headers, "content-encoding") {
        None | Some("identity") => body.chunks().boxed(),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(StreamReader::new(Box::pin(body.chunks())));
            decoder.multiple_members(true);
            ReaderStream::with_capacity(decoder, 64 << 10).boxed()
        }
        Some(_) => return Err(unsupported("any Content-Encoding but gzip")),
    };
    let Some(boundary) = header(&headers, "content-type").and_then(|kind| multer::parse_boundary(kind).ok())
    else {
        let entry = files.write(&guest.resolve(&path.ok_or_else(no_path)?)?, None, metadata, content).await?;
        return Ok(Json(vec![written(&entry)]));
    };

    let backlog = Backlog::default();
    let mut parts = multer::Multipart::new(backlog.hold_back(content), boundary);
    let mut entries = Vec::new();
    while let Some(part) =
        parts.next_field().await.map_err(|error| Error::BodyBroken(io::Error::other(error)))?
    {
        backlog.clear();
        let is_file = part.name() == Some("file");
        if is_file && path.is_none() {
            require_exact_name(part.headers())?;
        }
        let named = path.as_deref().or(part.file_name()).map(String::from);
        let content = part.map_err(io::Error::other).inspect(|_| backlog.clear());
        if !is_file {
            content.try_for_each(async |_| Ok(())).await.map_err(Error::BodyBroken)?;
            continue;
        }
        if entries.len() == if path.is_some() { 1 } else { MAX_PARTS } {
            return Err(Problem::invalid(
                "file",
                format!("a request has one file for its `path`, or else up to {MAX_PARTS}"),
            ));
        }
        entries.push(written(
            &files
                .write(&guest.resolve(&named.ok_or_else(no_path)?)?, None, metadata.clone(), content)
                .await?,
        ));
    }
    Ok(Json(entries))
}

/// Clients write a quote as `%22` and a newline as `%0A`, and leave a `%` as it is. Some double a backslash, and some
/// do not. So nothing tells which name was meant.
fn require_exact_name(part: &HeaderMap) -> Result<(), Problem> {
    let disposition =
        String::from_utf8_lossy(part.get("content-disposition").map_or(&[], |value| value.as_bytes()));
    let is_escape = |digits: &str| {
        let byte = digits.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        byte.is_some_and(|byte| byte < b' ' || byte == b'"')
    };
    match disposition.contains('\\') || disposition.split('%').skip(1).any(is_escape) {
        true => Err(Problem::invalid(
            "file",
            format!("a form cannot carry the name exactly ({disposition}); write that file by itself"),
        )),
        false => Ok(()),
    }
}

/// How many bytes the multipart parser has read since it last produced something.
#[derive(Clone, Default)]
struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    /// The parser reads for as long as anything is ready, and takes an end that comes with its first
    /// chunk for a break. So it is made to wait before each read.
    fn hold_back(&self, content: Content) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        stream::try_unfold((content, self.clone()), async |(mut content, backlog)| {
            tokio::task::yield_now().await;
            let Some(chunk) = content.try_next().await? else { return Ok(None) };
            match backlog.0.fetch_add(chunk.len(), Relaxed) > MAX_UNPARSED_BYTES {
                true => Err(io::Error::other("it is not a multipart form")),
                false => Ok(Some((chunk, (content, backlog)))),
            }
        })
    }
}
