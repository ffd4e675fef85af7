//! A tenant's snapshots.

use std::sync::Arc;

use axum::extract::State;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_types::record::Page;
use embercell_types::sandbox::{SnapshotRecord, SnapshotRequest};
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::daemon::Daemon;
use uuid::Uuid;

use crate::body::{JsonBody, OptionalJsonBody};
use crate::native::content::{Created, Reply};
use crate::native::parameters::{OfOwner, Paging};
use crate::native::routes::Routes;
use crate::query::{Name, Query};
use crate::relay::{Answer, Relay};
use crate::sandbox_call::Call;
use crate::{App, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .post("/v1/sandboxes/{id}/snapshots", create)
        .named("create_snapshot", "Save a sandbox for its tenant to start others from")
        .get("/v1/snapshots", list)
        .named("list_snapshots", "List snapshots, newest first")
        .get("/v1/snapshots/{name}", show)
        .named("get_snapshot", "Show a snapshot, by its id or its name")
        .patch("/v1/snapshots/{name}", set_visibility)
        .named("set_snapshot_visibility", "Share a snapshot with its tenant, or make it private")
        .delete("/v1/snapshots/{name}", remove)
        .named("delete_snapshot", "Delete a snapshot")
}

async fn create(
    Call { daemon, caller, id, .. }: Call,
    JsonBody(request): OptionalJsonBody<SnapshotRequest>,
) -> Result<Created<SnapshotRecord>, Problem> {
    Ok(Reply::created(daemon.snapshots.create(&caller, id, request).await?))
}

async fn list(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<SnapshotRecord>>, Problem> {
    Ok(Json(daemon.snapshots.list(&caller, cursor, limit).await?))
}

async fn show(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfOwner { owner }): Query<OfOwner>,
) -> Result<Json<SnapshotRecord>, Problem> {
    Ok(Json(daemon.snapshots.get(&caller, &name, owner.as_deref()).await?))
}

async fn set_visibility(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfOwner { owner }): Query<OfOwner>,
    JsonBody(VisibilityRequest { visibility }): JsonBody<VisibilityRequest>,
) -> Result<Json<SnapshotRecord>, Problem> {
    Ok(Json(daemon.snapshots.set_visibility(&caller, &name, owner.as_deref(), visibility).await?))
}

async fn remove(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Name(name): Name,
    Query(OfOwner { owner }): Query<OfOwner>,
    relay: Relay,
) -> Result<Answer<NoContent>, Problem> {
    let deleted = daemon.snapshots.delete(&caller, &name, owner.as_deref()).await?;
    relay.answer(deleted, |()| async { Ok(NoContent) }).await
}
