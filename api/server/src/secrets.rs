//! Secrets. No route returns a value.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::tenancy::{Secret, SecretRequest};
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::secrets::Whose;

use crate::query::{Name, Query};
use crate::{App, Payload, Problem};

fn tenant_in(mut query: Query) -> Result<Option<String>, Problem> {
    let tenant = query.take("tenant")?;
    query.finish().map(|()| tenant)
}

fn whose(mut query: Query) -> Result<Whose, Problem> {
    Ok(Whose { owner: query.take("owner")?, tenant: tenant_in(query)? })
}

/// The query names the tenant on every route, and the body may too, as it does for a key.
async fn request(query: Query, body: Payload) -> Result<SecretRequest, Problem> {
    let (tenant, mut request) = (tenant_in(query)?, body.json::<SecretRequest>().await?);
    match tenant {
        Some(tenant) if *request.tenant.get_or_insert(tenant.clone()) != tenant => {
            Err(Problem::invalid("tenant", "is one in the query and another in the body"))
        }
        _ => Ok(request),
    }
}

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    query: Query,
    body: Payload,
) -> Result<(StatusCode, Json<Secret>), Problem> {
    let secret = service.secrets().create(&caller, request(query, body).await?).await?;
    service.notice_access_changes().await?;
    Ok((StatusCode::CREATED, Json(secret)))
}

pub async fn replace(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    mut query: Query,
    body: Payload,
) -> Result<Json<Secret>, Problem> {
    let owner = query.take("owner")?;
    let secret = service.secrets().replace(&caller, &name, owner, request(query, body).await?).await?;
    service.notice_access_changes().await?;
    Ok(Json(secret))
}

pub async fn set_visibility(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
    body: Payload,
) -> Result<Json<Secret>, Problem> {
    let whose = whose(query)?;
    let VisibilityRequest { visibility } = body.json().await?;
    let secret = service.secrets().set_visibility(&caller, &whose, &name, visibility).await?;
    service.notice_access_changes().await?;
    Ok(Json(secret))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Secret>>, Problem> {
    let (cursor, limit) = (query.take::<String>("cursor")?, query.limit()?);
    Ok(Json(service.secrets().list(&caller, tenant_in(query)?.as_deref(), cursor.as_deref(), limit).await?))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<Json<Secret>, Problem> {
    Ok(Json(service.secrets().get(&caller, &whose(query)?, &name).await?))
}

pub async fn remove(
    State(service): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    query: Query,
) -> Result<StatusCode, Problem> {
    service.secrets().delete(&caller, &whose(query)?, &name).await?;
    service.notice_access_changes().await?;
    Ok(StatusCode::NO_CONTENT)
}
