//! Big inputs.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::{Page, Upload};

use crate::query::{Query, Target, idempotency_key};
use crate::{App, Payload, Problem};

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    headers: HeaderMap,
    body: Payload,
) -> Result<(StatusCode, Json<Upload>), Problem> {
    query.finish()?;
    let (announced_bytes, key) = (body.announced_bytes(), idempotency_key(&headers)?);
    Ok((StatusCode::CREATED, Json(service.upload(&caller, body.chunks(), announced_bytes, key).await?)))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Upload>>, Problem> {
    let (cursor, limit) = (query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.uploads(&caller, cursor, limit).await?))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<StatusCode, Problem> {
    query.finish()?;
    service.delete_upload(&caller, target.id).await?;
    Ok(StatusCode::NO_CONTENT)
}
