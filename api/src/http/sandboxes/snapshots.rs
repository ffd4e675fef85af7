//! A tenant's snapshots.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use embercell_vmm_manager::lasting::SnapshotRecord;
use embercell_vmm_manager::policy::Caller;
use embercell_vmm_manager::record::Page;

use super::Call;
use crate::http::query::{Name, Query};
use crate::http::{App, Payload, Problem};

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
    query.finish()?;
    Ok(Json(service.snapshot(&caller, &name).await?))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<StatusCode, Problem> {
    query.finish()?;
    service.delete_snapshot(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}
