//! Tenants.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::tenancy::Tenant;
use embercell_types::usage::TenantUsage;

use crate::query::{Name, Query};
use crate::{App, Payload, Problem};

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    body: Payload,
) -> Result<(StatusCode, Json<Tenant>), Problem> {
    query.finish()?;
    Ok((StatusCode::CREATED, Json(service.accounts().create_tenant(&caller, body.json().await?).await?)))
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

pub async fn usage(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    mut query: Query,
) -> Result<Json<TenantUsage>, Problem> {
    let (since, until) = (query.time("since")?, query.time("until")?);
    query.finish()?;
    Ok(Json(service.accounts().usage(&caller, &name, since, until).await?))
}

pub async fn update(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
    body: Payload,
) -> Result<Json<Tenant>, Problem> {
    query.finish()?;
    let tenant = service.accounts().update_tenant(&caller, &name, body.json().await?).await?;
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
