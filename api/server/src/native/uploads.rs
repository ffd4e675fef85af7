//! Big inputs.

use std::sync::Arc;

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::{Page, Upload};
use embercell_vmm_manager::daemon::Daemon;
use uuid::Uuid;

use super::content::{Created, Reply};
use super::parameters::Paging;
use super::routes::Routes;
use crate::query::{IdempotencyKey, Query, Target};
use crate::{App, Payload, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .post("/v1/uploads", create)
        .named("create_upload", "Store a big input, for a task or an import to name")
        .get("/v1/uploads", list)
        .named("list_uploads", "List uploads, newest first")
        .delete("/v1/uploads/{id}", remove)
        .named("delete_upload", "Remove an upload")
}

async fn create(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    IdempotencyKey(key): IdempotencyKey,
    body: Payload,
) -> Result<Created<Upload>, Problem> {
    let announced_bytes = body.announced_bytes();
    Ok(Reply::created(daemon.uploads.create(&caller, body.chunks(), announced_bytes, key).await?))
}

async fn list(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<Upload>>, Problem> {
    Ok(Json(daemon.uploads.list(&caller, cursor, limit).await?))
}

async fn remove(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<NoContent, Problem> {
    daemon.uploads.delete(&caller, target.id).await?;
    Ok(NoContent)
}
