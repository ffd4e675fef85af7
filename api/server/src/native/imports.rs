//! Imports and builds of images.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::image::{Import, ImportRequest};
use embercell_types::record::Page;
use embercell_vmm_manager::task::Service;
use uuid::Uuid;

use super::content::{DoneOrAccepted, JsonBody, Reply};
use super::parameters::{Paging, Wait};
use super::routes::Routes;
use crate::query::{IdempotencyKey, Query, Target};
use crate::{App, Problem};

pub fn routes() -> Routes<Arc<Service>> {
    Routes::new()
        .post("/v1/images", import)
        .named("import_image", "Import or build an image")
        .get("/v1/imports", list_imports)
        .named("list_imports", "List imports, newest first")
        .get("/v1/imports/{id}", show_import)
        .named("get_import", "Show an import, as soon as it is done or the wait is over")
        .post("/v1/imports/{id}/cancel", cancel_import)
        .named("cancel_import", "Stop an import")
}

async fn import(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Query(wait): Query<Wait>,
    IdempotencyKey(key): IdempotencyKey,
    JsonBody(request): JsonBody<ImportRequest>,
) -> Result<DoneOrAccepted<Import>, Problem> {
    let id = service.begin_import(&caller, request, key).await?;
    let import = service.import(&caller, id, wait.or_zero()).await?;
    Ok(Reply::new(import.done, import).with_header(LOCATION, format!("/v1/imports/{id}")))
}

async fn list_imports(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<Import>>, Problem> {
    Ok(Json(service.list_imports(&caller, cursor, limit).await?))
}

async fn show_import(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    Query(wait): Query<Wait>,
) -> Result<Json<Import>, Problem> {
    Ok(Json(service.import(&caller, target.id, wait.or_zero()).await?))
}

async fn cancel_import(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    Query(wait): Query<Wait>,
) -> Result<DoneOrAccepted<Import>, Problem> {
    service.cancel_import(&caller, target.id).await?;
    let import = service.import(&caller, target.id, wait.or_zero()).await?;
    Ok(Reply::new(import.done, import))
}
