//! Images, and the imports that bring them.

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::image::{Import, NamedImage, Pruned};
use embercell_types::record::Page;
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::library::ImageScope;

use crate::query::{Name, Query, Target, idempotency_key};
use crate::tasks::done_or_accepted;
use crate::{App, Payload, Problem};

/// The last of a query's parameters.
fn image_scope(mut query: Query) -> Result<ImageScope, Problem> {
    let image_scope =
        ImageScope { catalog: query.flag("catalog")?, tenant: query.take("tenant")?, owner: None };
    query.finish().map(|()| image_scope)
}

/// The same, on a route for one name.
fn shelf_of_one(mut query: Query) -> Result<ImageScope, Problem> {
    Ok(ImageScope { owner: query.take("owner")?, ..image_scope(query)? })
}

pub async fn import(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
    headers: HeaderMap,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    let id = service.begin_import(&caller, body.json().await?, idempotency_key(&headers)?).await?;
    let import = service.import(&caller, id, wait).await?;
    Ok((done_or_accepted(import.done), [(LOCATION, format!("/v1/imports/{id}"))], Json(import)))
}

pub async fn list_imports(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Import>>, Problem> {
    let (cursor, limit) = (query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.list_imports(&caller, cursor, limit).await?))
}

pub async fn show_import(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    mut query: Query,
) -> Result<Json<Import>, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    Ok(Json(service.import(&caller, target.id, wait).await?))
}

pub async fn cancel_import(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    mut query: Query,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    service.cancel_import(&caller, target.id).await?;
    let import = service.import(&caller, target.id, wait).await?;
    Ok((done_or_accepted(import.done), Json(import)))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<NamedImage>>, Problem> {
    let (cursor, limit) = (query.take::<String>("cursor")?, query.limit()?);
    Ok(Json(service.library().list(&caller, &image_scope(query)?, cursor.as_deref(), limit).await?))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<Json<NamedImage>, Problem> {
    Ok(Json(service.library().show(&caller, &shelf_of_one(query)?, &name).await?))
}

pub async fn set_visibility(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
    body: Payload,
) -> Result<Json<NamedImage>, Problem> {
    let image_scope = shelf_of_one(query)?;
    let VisibilityRequest { visibility } = body.json().await?;
    Ok(Json(service.library().set_visibility(&caller, &image_scope, &name, visibility).await?))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<StatusCode, Problem> {
    service.remove_image(&caller, &shelf_of_one(query)?, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn prune(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
) -> Result<Json<Pruned>, Problem> {
    Ok(Json(service.prune_images(&caller, &image_scope(query)?).await?))
}
