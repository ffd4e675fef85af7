//! Big inputs.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use embercell_vmm_manager::policy::Caller;
use embercell_vmm_manager::record::{Page, Upload};

use super::query::{Query, Target, idempotency_key};
use super::{App, Problem, body};

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Upload>), Problem> {
    query.finish()?;
    Ok((
        StatusCode::CREATED,
        Json(service.upload(&caller, body::chunks(body), idempotency_key(&headers)?).await?),
    ))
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
