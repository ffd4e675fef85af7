//! A fleet's nodes.

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::node::Node;
use embercell_types::record::Page;
use uuid::Uuid;

use super::state::Admin;
use crate::Problem;
use crate::native::parameters::Paging;
use crate::native::routes::Routes;
use crate::query::{Query, Target};

pub fn routes() -> Routes<Admin> {
    Routes::new()
        .get("/v1/nodes", list)
        .named("list_nodes", "List a fleet's nodes; a single host has none")
        .get("/v1/nodes/{id}", show)
        .named("get_node", "Show a node")
        .post("/v1/nodes/{id}/drain", drain)
        .named("drain_node", "Give a node no new work")
        .post("/v1/nodes/{id}/resume", resume)
        .named("resume_node", "Give a drained node work again")
        .delete("/v1/nodes/{id}", remove)
        .named(
            "delete_node",
            "Forget a node that is down for good, with its paused sandboxes and its snapshots",
        )
}

async fn list(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<Node>>, Problem> {
    Ok(Json(admin.nodes().list(&caller, cursor, limit).await?))
}

async fn show(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Json<Node>, Problem> {
    Ok(Json(admin.nodes().get(&caller, target.id).await?))
}

async fn drain(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Json<Node>, Problem> {
    Ok(Json(admin.nodes().set_drained(&caller, target.id, true).await?))
}

async fn resume(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<Json<Node>, Problem> {
    Ok(Json(admin.nodes().set_drained(&caller, target.id, false).await?))
}

async fn remove(
    State(admin): State<Admin>,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<NoContent, Problem> {
    admin.nodes().remove(&caller, target.id).await?;
    Ok(NoContent)
}
