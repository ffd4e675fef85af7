//! API keys.

use axum::extract::State;
use axum::http::header::CACHE_CONTROL;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::tenancy::{Key, KeyRequest, NewKey};
use uuid::Uuid;

use super::state::Admin;
use crate::Problem;
use crate::body::JsonBody;
use crate::native::content::{Created, Reply};
use crate::native::parameters::{OfTenant, Paging};
use crate::native::routes::Routes;
use crate::query::{Query, Target};

pub fn routes() -> Routes<Admin> {
    Routes::new()
        .post("/v1/keys", create)
        .named("create_key", "Make a key, and show it this once")
        .get("/v1/keys", list)
        .named("list_keys", "List keys, newest first")
        .get("/v1/keys/{id}", show)
        .named("get_key", "Show a key")
        .delete("/v1/keys/{id}", revoke)
        .named("revoke_key", "Revoke a key, and end its open requests")
}

async fn create(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    JsonBody(request): JsonBody<KeyRequest>,
) -> Result<Created<NewKey>, Problem> {
    let key = admin.accounts().create_key(&caller, request).await?;
    Ok(Reply::created(key).with_header(CACHE_CONTROL, "no-store".into()))
}

async fn list(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(OfTenant { tenant }): Query<OfTenant>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<Key>>, Problem> {
    Ok(Json(admin.accounts().keys(&caller, tenant.as_deref(), cursor, limit).await?))
}

async fn show(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Json<Key>, Problem> {
    Ok(Json(admin.accounts().key(&caller, target.id).await?))
}

async fn revoke(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Json<Key>, Problem> {
    let key = admin.accounts().revoke_key(&caller, target.id).await?;
    admin.notice_access_changes().await?;
    Ok(Json(key))
}
