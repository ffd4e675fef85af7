//! Listing, sharing and removing images.

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::image::{NamedImage, Pruned};
use embercell_types::record::Page;
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::images::ImageScope;
use schemars::JsonSchema;
use serde::Deserialize;

use super::state::Admin;
use crate::Problem;
use crate::body::JsonBody;
use crate::native::parameters::{OfOwner, Paging};
use crate::native::routes::Routes;
use crate::query::{Name, Query};

pub fn routes() -> Routes<Admin> {
    Routes::new()
        .get("/v1/images", list)
        .named("list_images", "List the catalog's images, and then the tenants'")
        .get("/v1/images/{*name}", show)
        .named("get_image", "Show an image")
        .patch("/v1/images/{*name}", set_visibility)
        .named("set_image_visibility", "Share an image with its tenant, or make it private")
        .delete("/v1/images/{*name}", remove)
        .named("delete_image", "Remove an image's name")
        .post("/v1/images/prune", prune)
        .named("prune_images", "Remove the images that tasks pulled")
}

#[derive(Deserialize, JsonSchema)]
struct Scope {
    #[serde(default)]
    catalog: bool,
    tenant: Option<String>,
}

impl Scope {
    fn of(self, owner: Option<String>) -> ImageScope {
        ImageScope { catalog: self.catalog, tenant: self.tenant, owner }
    }
}

async fn list(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(scope): Query<Scope>,
    Query(Paging { cursor, limit }): Query<Paging<String>>,
) -> Result<Json<Page<NamedImage>>, Problem> {
    Ok(Json(admin.images()?.list(&caller, &scope.of(None), cursor.as_deref(), limit).await?))
}

async fn show(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(scope): Query<Scope>,
    Query(OfOwner { owner }): Query<OfOwner>,
) -> Result<Json<NamedImage>, Problem> {
    Ok(Json(admin.images()?.show(&caller, &scope.of(owner), &name).await?))
}

async fn set_visibility(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(scope): Query<Scope>,
    Query(OfOwner { owner }): Query<OfOwner>,
    JsonBody(VisibilityRequest { visibility }): JsonBody<VisibilityRequest>,
) -> Result<Json<NamedImage>, Problem> {
    Ok(Json(admin.images()?.set_visibility(&caller, &scope.of(owner), &name, visibility).await?))
}

async fn remove(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(scope): Query<Scope>,
    Query(OfOwner { owner }): Query<OfOwner>,
) -> Result<NoContent, Problem> {
    admin.remove_image(&caller, &scope.of(owner), &name).await?;
    Ok(NoContent)
}

async fn prune(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(scope): Query<Scope>,
) -> Result<Json<Pruned>, Problem> {
    Ok(Json(admin.prune_images(&caller, &scope.of(None)).await?))
}
