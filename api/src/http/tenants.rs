//! Tenants.

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use embercell_vmm_manager::policy::Caller;
use embercell_vmm_manager::record::Page;
use embercell_vmm_manager::tenancy::Tenant;

use super::query::{Name, Query};
use super::{App, Problem, body};

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    body: Body,
) -> Result<(StatusCode, Json<Tenant>), Problem> {
    query.finish()?;
    Ok((StatusCode::CREATED, Json(service.accounts().create_tenant(&caller, body::json(body).await?).await?)))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Tenant>>, Problem> {
    let (cursor, limit) = (query.take::<String>("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.accounts().tenants(&caller, cursor.as_deref(), limit).await?))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<Json<Tenant>, Problem> {
    query.finish()?;
    Ok(Json(service.accounts().tenant(&caller, &name).await?))
}

pub async fn update(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
    body: Body,
) -> Result<Json<Tenant>, Problem> {
    query.finish()?;
    let tenant = service.accounts().update_tenant(&caller, &name, body::json(body).await?).await?;
    service.notice_access_changes().await?;
    Ok(Json(tenant))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<StatusCode, Problem> {
    query.finish()?;
    service.accounts().delete_tenant(&caller, &name).await?;
    service.notice_access_changes().await?;
    Ok(StatusCode::NO_CONTENT)
}
