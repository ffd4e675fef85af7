//! A running sandbox's files.

use std::num::NonZeroU32;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, NoContent, Response};
use embercell_policy::file_mode;
use embercell_types::record::Page;
use embercell_types::sandbox::{FileEntry, FolderRequest, MoveRequest};
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::{Error, FileProblem};
use embercell_vmm_manager::sandboxes::Files;
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::attachment::attachment;
use crate::body::JsonBody;
use crate::native::content::{BYTES, EVENTS};
use crate::native::parameters::Offset;
use crate::native::routes::Routes;
use crate::query::Query;
use crate::sandbox_call::Call;
use crate::{Payload, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .get("/v1/sandboxes/{id}/files", read)
        .named("read_file", "Read a file")
        .responds(200, Some(BYTES))
        .put("/v1/sandboxes/{id}/files", write)
        .named("write_file", "Write a file, and make the folders above it")
        .delete("/v1/sandboxes/{id}/files", remove)
        .named("remove_file", "Remove a file or a folder")
        .get("/v1/sandboxes/{id}/files/info", describe)
        .named("describe_file", "Describe a file or a folder")
        .get("/v1/sandboxes/{id}/files/list", list)
        .named("list_files", "List a folder")
        .post("/v1/sandboxes/{id}/files/move", rename)
        .named("move_file", "Move a file or a folder")
        .post("/v1/sandboxes/{id}/files/mkdir", make_folder)
        .named("make_folder", "Make a folder and those above it, if they are missing")
        .get("/v1/sandboxes/{id}/files/watch", watch)
        .named("watch_files", "Follow the changes in a folder")
        .responds(200, Some(EVENTS))
        .get("/v1/sandboxes/{id}/files/archive", pack)
        .named("pack_folder", "Read a folder as a tar archive")
        .responds(200, Some(BYTES))
        .put("/v1/sandboxes/{id}/files/archive", unpack)
        .named("unpack_folder", "Unpack a tar archive in a folder")
}

#[derive(Deserialize, JsonSchema)]
struct Location {
    #[schemars(length(min = 1))]
    path: String,
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Mode {
    mode: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Recursive {
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Depth {
    depth: Option<NonZeroU32>,
}

async fn open(call: &Call, user: Option<String>) -> Result<Files, Problem> {
    Ok(call.session().await?.files(user.as_deref())?)
}

type EntryResult = Result<Json<FileEntry>, Problem>;

async fn read(
    call: Call,
    Query(Location { path, user }): Query<Location>,
    Query(Offset { offset }): Query<Offset>,
) -> Result<Response, Problem> {
    let files = open(&call, user).await?;
    let (_, content) = files.read(&path, offset.unwrap_or(0)).await?;
    Ok(attachment(path.rsplit('/').next().unwrap_or_default(), Body::from_stream(content)))
}

async fn write(
    call: Call,
    Query(Location { path, user }): Query<Location>,
    Query(Mode { mode }): Query<Mode>,
    body: Payload,
) -> EntryResult {
    let mode = mode.map(|mode| file_mode("mode", &mode)).transpose().map_err(Error::from)?;
    let files = open(&call, user).await?;
    Ok(Json(files.write(&path, mode, Default::default(), body.chunks()).await?))
}

async fn remove(
    call: Call,
    Query(Location { path, user }): Query<Location>,
    Query(Recursive { recursive }): Query<Recursive>,
) -> Result<NoContent, Problem> {
    let files = open(&call, user).await?;
    files.remove(&path, recursive).await?;
    Ok(NoContent)
}

async fn describe(call: Call, Query(Location { path, user }): Query<Location>) -> EntryResult {
    let files = open(&call, user).await?;
    Ok(Json(files.describe(&path).await?))
}

async fn list(
    call: Call,
    Query(Location { path, user }): Query<Location>,
    Query(Depth { depth }): Query<Depth>,
) -> Result<Json<Page<FileEntry>>, Problem> {
    let files = open(&call, user).await?;
    Ok(Json(Page::whole(files.list(&path, depth.map_or(1, u32::from)).await?)))
}

async fn rename(call: Call, JsonBody(MoveRequest { from, to, user }): JsonBody<MoveRequest>) -> EntryResult {
    Ok(Json(open(&call, user).await?.rename(&from, &to).await?))
}

async fn make_folder(
    call: Call,
    JsonBody(FolderRequest { path, user }): JsonBody<FolderRequest>,
) -> EntryResult {
    let files = open(&call, user).await?;
    match files.make_folder(&path).await {
        Err(Error::File(FileProblem::Exists, _)) => Ok(Json(files.describe(&path).await?)),
        made => Ok(Json(made?)),
    }
}

async fn pack(call: Call, Query(Location { path, user }): Query<Location>) -> Result<Response, Problem> {
    let files = open(&call, user).await?;
    Ok(attachment("folder.tar", Body::from_stream(files.pack(&path).await?)))
}

async fn unpack(call: Call, Query(Location { path, user }): Query<Location>, body: Payload) -> EntryResult {
    let files = open(&call, user).await?;
    Ok(Json(files.unpack(&path, body.chunks()).await?))
}

async fn watch(
    call: Call,
    Query(Location { path, user }): Query<Location>,
    Query(Recursive { recursive }): Query<Recursive>,
) -> Result<Response, Problem> {
    let files = open(&call, user).await?;
    let event =
        |name, data: serde_json::Value| Ok::<_, Error>(Event::default().event(name).data(data.to_string()));
    let changes = stream::unfold(Some(files.watch(&path, recursive).await?), move |watch| async move {
        let mut watch = watch?;
        Some(match watch.next().await.map_err(Problem::from) {
            Ok(Some(change)) => (event("change", json!(change)), Some(watch)),
            Ok(None) => (event("done", json!({})), None),
            Err(problem) => (event("error", json!({"code": problem.code, "message": problem.detail})), None),
        })
    });
    let events = stream::iter([event("ready", json!({}))]).chain(changes);
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
