//! Secrets. No route returns a value.

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::tenancy::{Secret, SecretRequest};
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::tenants::Whose;

use super::state::Admin;
use crate::Problem;
use crate::body::JsonBody;
use crate::native::content::{Created, Reply};
use crate::native::parameters::{OfOwner, OfTenant, Paging};
use crate::native::routes::Routes;
use crate::query::{Name, Query};

pub fn routes() -> Routes<Admin> {
    Routes::new()
        .post("/v1/secrets", create)
        .named("create_secret", "Store a secret, which no route returns")
        .get("/v1/secrets", list)
        .named("list_secrets", "List secrets")
        .get("/v1/secrets/{name}", show)
        .named("get_secret", "Show all of a secret but its value")
        .put("/v1/secrets/{name}", replace)
        .named("replace_secret", "Replace a secret as a whole")
        .patch("/v1/secrets/{name}", set_visibility)
        .named("set_secret_visibility", "Share a secret with its tenant, or make it private")
        .delete("/v1/secrets/{name}", remove)
        .named("delete_secret", "Delete a secret")
}

/// The query names the tenant on every route, and the body may too, as it does for a key.
fn in_tenant(tenant: Option<String>, mut request: SecretRequest) -> Result<SecretRequest, Problem> {
    match tenant {
        Some(tenant) if *request.tenant.get_or_insert(tenant.clone()) != tenant => {
            Err(Problem::invalid("tenant", "is one in the query and another in the body"))
        }
        _ => Ok(request),
    }
}

async fn create(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(OfTenant { tenant }): Query<OfTenant>,
    JsonBody(request): JsonBody<SecretRequest>,
) -> Result<Created<Secret>, Problem> {
    let secret = admin.secrets().create(&caller, in_tenant(tenant, request)?).await?;
    admin.notice_access_changes().await?;
    Ok(Reply::created(secret))
}

async fn replace(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfTenant { tenant }): Query<OfTenant>,
    Query(OfOwner { owner }): Query<OfOwner>,
    JsonBody(request): JsonBody<SecretRequest>,
) -> Result<Json<Secret>, Problem> {
    let secret = admin.secrets().replace(&caller, &name, owner, in_tenant(tenant, request)?).await?;
    admin.notice_access_changes().await?;
    Ok(Json(secret))
}

async fn set_visibility(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfTenant { tenant }): Query<OfTenant>,
    Query(OfOwner { owner }): Query<OfOwner>,
    JsonBody(VisibilityRequest { visibility }): JsonBody<VisibilityRequest>,
) -> Result<Json<Secret>, Problem> {
    let whose = Whose { tenant, owner };
    let secret = admin.secrets().set_visibility(&caller, &whose, &name, visibility).await?;
    admin.notice_access_changes().await?;
    Ok(Json(secret))
}

async fn list(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(OfTenant { tenant }): Query<OfTenant>,
    Query(Paging { cursor, limit }): Query<Paging<String>>,
) -> Result<Json<Page<Secret>>, Problem> {
    Ok(Json(admin.secrets().list(&caller, tenant.as_deref(), cursor.as_deref(), limit).await?))
}

async fn show(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfTenant { tenant }): Query<OfTenant>,
    Query(OfOwner { owner }): Query<OfOwner>,
) -> Result<Json<Secret>, Problem> {
    Ok(Json(admin.secrets().get(&caller, &Whose { tenant, owner }, &name).await?))
}

async fn remove(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfTenant { tenant }): Query<OfTenant>,
    Query(OfOwner { owner }): Query<OfOwner>,
) -> Result<NoContent, Problem> {
    admin.secrets().delete(&caller, &Whose { tenant, owner }, &name).await?;
    admin.notice_access_changes().await?;
    Ok(NoContent)
}
