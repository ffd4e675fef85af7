//! Tenants.

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::tenancy::{Tenant, TenantRequest};
use embercell_types::usage::TenantUsage;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::state::Admin;
use crate::Problem;
use crate::body::JsonBody;
use crate::native::content::{Created, Reply};
use crate::native::parameters::{Paging, Time};
use crate::native::routes::Routes;
use crate::query::{Name, Query};

pub fn routes() -> Routes<Admin> {
    Routes::new()
        .post("/v1/tenants", create)
        .named("create_tenant", "Make a tenant")
        .get("/v1/tenants", list)
        .named("list_tenants", "List tenants")
        .get("/v1/tenants/{name}", show)
        .named("get_tenant", "Show a tenant")
        .patch("/v1/tenants/{name}", update)
        .named("update_tenant", "Change the settings that are named; null unsets one")
        .delete("/v1/tenants/{name}", remove)
        .named("delete_tenant", "Delete a tenant that has no tasks, sandboxes, snapshots, uploads or images")
        .get("/v1/tenants/{name}/usage", usage)
        .named("get_usage", "Add up what a tenant's tasks have used")
}

#[derive(Deserialize, JsonSchema)]
struct Period {
    since: Option<Time>,
    until: Option<Time>,
}

// Kept as JSON, because a setting that is `null` differs from one that is left out.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
struct TenantPatch(#[schemars(with = "TenantRequest")] Value);

async fn create(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<TenantRequest>,
) -> Result<Created<Tenant>, Problem> {
    Ok(Reply::created(admin.accounts().create_tenant(&caller, request).await?))
}

async fn list(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(Paging { cursor, limit }): Query<Paging<String>>,
) -> Result<Json<Page<Tenant>>, Problem> {
    Ok(Json(admin.accounts().tenants(&caller, cursor.as_deref(), limit).await?))
}

async fn show(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
) -> Result<Json<Tenant>, Problem> {
    Ok(Json(admin.accounts().tenant(&caller, &name).await?))
}

async fn usage(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(Period { since, until }): Query<Period>,
) -> Result<Json<TenantUsage>, Problem> {
    Ok(Json(
        admin.accounts().usage(&caller, &name, since.map(|time| time.0), until.map(|time| time.0)).await?,
    ))
}

async fn update(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    JsonBody(TenantPatch(request)): JsonBody<TenantPatch>,
) -> Result<Json<Tenant>, Problem> {
    let tenant = admin.accounts().update_tenant(&caller, &name, request).await?;
    admin.notice_access_changes().await?;
    Ok(Json(tenant))
}

async fn remove(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
) -> Result<NoContent, Problem> {
    admin.accounts().delete_tenant(&caller, &name).await?;
    admin.notice_access_changes().await?;
    Ok(NoContent)
}
