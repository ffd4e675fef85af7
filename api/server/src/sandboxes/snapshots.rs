//! A tenant's snapshots.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::sandbox::SnapshotRecord;
use embercell_types::visibility::VisibilityRequest;

use super::Call;
use crate::query::{Name, Query};
use crate::{App, Payload, Problem};

fn owner_in(mut query: Query) -> Result<Option<String>, Problem> {
    let owner = query.take("owner")?;
    query.finish().map(|()| owner)
}

pub async fn create(
    Call { service, caller, id, .. }: Call,
    query: Query,
    body: Payload,
) -> Result<(StatusCode, Json<SnapshotRecord>), Problem> {
    query.finish()?;
    Ok((StatusCode::CREATED, Json(service.create_snapshot(&caller, id, body.optional_json().await?).await?)))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<SnapshotRecord>>, Problem> {
    let (cursor, limit) = (query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.snapshots(&caller, cursor, limit).await?))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<Json<SnapshotRecord>, Problem> {
    Ok(Json(service.snapshot(&caller, &name, owner_in(query)?.as_deref()).await?))
}

pub async fn set_visibility(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
    body: Payload,
) -> Result<Json<SnapshotRecord>, Problem> {
    let owner = owner_in(query)?;
    let VisibilityRequest { visibility } = body.json().await?;
    Ok(Json(service.set_snapshot_visibility(&caller, &name, owner.as_deref(), visibility).await?))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<StatusCode, Problem> {
    service.delete_snapshot(&caller, &name, owner_in(query)?.as_deref()).await?;
    Ok(StatusCode::NO_CONTENT)
}
