//! A running sandbox's files.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use embercell_policy::file_mode;
use embercell_types::record::Page;
use embercell_types::sandbox::{FileEntry, FolderRequest, MoveRequest};
use embercell_vmm_manager::error::{Error, FileProblem};
use embercell_vmm_manager::task::Files;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::Call;
use crate::output::attachment;
use crate::query::Query;
use crate::{Payload, Problem};

type Described = Result<Json<FileEntry>, Problem>;

/// Takes the last two parameters, and returns the path.
async fn open(call: &Call, mut query: Query) -> Result<(Files, String), Problem> {
    let (path, user) = (query.needed("path")?, query.take::<String>("user")?);
    query.finish()?;
    Ok((call.session().await?.files(user.as_deref())?, path))
}

pub async fn read(call: Call, mut query: Query) -> Result<Response, Problem> {
    let offset = query.take("offset")?.unwrap_or(0);
    let (files, path) = open(&call, query).await?;
    let (_, content) = files.read(&path, offset).await?;
    Ok(attachment(path.rsplit('/').next().unwrap_or_default(), Body::from_stream(content)))
}

pub async fn write(call: Call, mut query: Query, body: Payload) -> Described {
    let mode = query
        .take::<String>("mode")?
        .map(|mode| file_mode("mode", &mode))
        .transpose()
        .map_err(Error::from)?;
    let (files, path) = open(&call, query).await?;
    Ok(Json(files.write(&path, mode, Default::default(), body.chunks()).await?))
}

pub async fn remove(call: Call, mut query: Query) -> Result<StatusCode, Problem> {
    let recursive = query.flag("recursive")?;
    let (files, path) = open(&call, query).await?;
    files.remove(&path, recursive).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn describe(call: Call, query: Query) -> Described {
    let (files, path) = open(&call, query).await?;
    Ok(Json(files.describe(&path).await?))
}

pub async fn list(call: Call, mut query: Query) -> Result<Json<Page<FileEntry>>, Problem> {
    let depth = query.take::<std::num::NonZeroU32>("depth")?.map_or(1, u32::from);
    let (files, path) = open(&call, query).await?;
    Ok(Json(Page::whole(files.list(&path, depth).await?)))
}

pub async fn rename(call: Call, query: Query, body: Payload) -> Described {
    query.finish()?;
    let MoveRequest { from, to, user } = body.json().await?;
    Ok(Json(call.session().await?.files(user.as_deref())?.rename(&from, &to).await?))
}

pub async fn make_folder(call: Call, query: Query, body: Payload) -> Described {
    query.finish()?;
    let FolderRequest { path, user } = body.json().await?;
    let files = call.session().await?.files(user.as_deref())?;
    match files.make_folder(&path).await {
        Err(Error::File(FileProblem::Exists, _)) => Ok(Json(files.describe(&path).await?)),
        made => Ok(Json(made?)),
    }
}

pub async fn pack(call: Call, query: Query) -> Result<Response, Problem> {
    let (files, path) = open(&call, query).await?;
    Ok(attachment("folder.tar", Body::from_stream(files.pack(&path).await?)))
}

pub async fn unpack(call: Call, query: Query, body: Payload) -> Described {
    let (files, path) = open(&call, query).await?;
    Ok(Json(files.unpack(&path, body.chunks()).await?))
}

pub async fn watch(call: Call, mut query: Query) -> Result<Response, Problem> {
    let recursive = query.flag("recursive")?;
    let (files, path) = open(&call, query).await?;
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
