//! API keys.

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::tenancy::Key;

use crate::query::{Query, Target};
use crate::{App, Payload, Problem};

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    query.finish()?;
    let key = service.accounts().create_key(&caller, body.json().await?).await?;
    Ok((StatusCode::CREATED, [(CACHE_CONTROL, "no-store")], Json(key)))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Key>>, Problem> {
    let (tenant, cursor, limit) = (query.take::<String>("tenant")?, query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.accounts().keys(&caller, tenant.as_deref(), cursor, limit).await?))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Json<Key>, Problem> {
    query.finish()?;
    Ok(Json(service.accounts().key(&caller, target.id).await?))
}

pub async fn revoke(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<Json<Key>, Problem> {
    query.finish()?;
    let key = service.accounts().revoke_key(&caller, target.id).await?;
    service.notice_access_changes().await?;
    Ok(Json(key))
}
