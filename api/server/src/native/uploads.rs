//! Big inputs.

use std::sync::Arc;

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::{Page, Upload};
use embercell_vmm_manager::task::Service;
use uuid::Uuid;

use super::content::{Created, Reply};
use super::parameters::Paging;
use super::routes::Routes;
use crate::query::{IdempotencyKey, Query, Target};
use crate::{App, Payload, Problem};

pub fn routes() -> Routes<Arc<Service>> {
    Routes::new()
        .post("/v1/uploads", create)
        .named("create_upload", "Store a big input, for a task or an import to name")
        .get("/v1/uploads", list)
        .named("list_uploads", "List uploads, newest first")
        .delete("/v1/uploads/{id}", remove)
        .named("delete_upload", "Remove an upload")
}

async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    IdempotencyKey(key): IdempotencyKey,
    body: Payload,
) -> Result<Created<Upload>, Problem> {
    let announced_bytes = body.announced_bytes();
    Ok(Reply::created(service.upload(&caller, body.chunks(), announced_bytes, key).await?))
}

async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<Upload>>, Problem> {
    Ok(Json(service.uploads(&caller, cursor, limit).await?))
}

async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<NoContent, Problem> {
    service.delete_upload(&caller, target.id).await?;
    Ok(NoContent)
}
