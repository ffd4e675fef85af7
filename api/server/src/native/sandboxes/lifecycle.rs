//! Creating, finding, changing, pausing, forking and ending sandboxes.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_store::SandboxFilter;
use embercell_types::record::Page;
use embercell_types::request::EgressRequest;
use embercell_types::sandbox::{
    ExtendRequest, ForkRequest, PauseRequest, ResumeRequest, SandboxRecord, SandboxRequest, SandboxState,
    SandboxUsage,
};
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use uuid::Uuid;

use crate::body::{JsonBody, OptionalJsonBody};
use crate::native::content::{CreatedOrAccepted, DoneOrAccepted, Reply};
use crate::native::parameters::{Filters, Paging, SANDBOX_WAIT, Wait};
use crate::native::routes::Routes;
use crate::query::{IdempotencyKey, Query};
use crate::relay::{Answer, Relayable};
use crate::sandbox_call::{Call, after_waiting, settled};
use crate::{App, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .post("/v1/sandboxes", create)
        .named("create_sandbox", "Start a sandbox that runs many commands")
        .get("/v1/sandboxes", list)
        .named("list_sandboxes", "List sandboxes, newest first")
        .get("/v1/sandboxes/{id}", show)
        .named("get_sandbox", "Show a sandbox, as soon as it is no longer queued or the wait is over")
        .delete("/v1/sandboxes/{id}", remove)
        .named("delete_sandbox", "Stop a sandbox, and forget it")
        .post("/v1/sandboxes/{id}/stop", stop)
        .named("stop_sandbox", "Stop a sandbox, and keep its record and its commands' output")
        .post("/v1/sandboxes/{id}/extend", extend)
        .named("extend_sandbox", "Set how long a sandbox lasts from now")
        .patch("/v1/sandboxes/{id}", set_visibility)
        .named("set_sandbox_visibility", "Share a sandbox with its tenant, or make it private")
        .put("/v1/sandboxes/{id}/egress", set_egress)
        .named("set_sandbox_egress", "Replace what a sandbox may reach")
        .get("/v1/sandboxes/{id}/usage", usage)
        .named("get_sandbox_usage", "Measure what a running sandbox uses")
        .post("/v1/sandboxes/{id}/pause", pause)
        .named("pause_sandbox", "Save a sandbox to disk, and free its CPUs and its memory")
        .post("/v1/sandboxes/{id}/resume", resume)
        .named("resume_sandbox", "Let a paused sandbox run on")
        .post("/v1/sandboxes/{id}/fork", fork)
        .named("fork_sandbox", "Start copies of a sandbox, with its memory and its processes")
}

fn has_left_queue(sandbox: &SandboxRecord) -> bool {
    sandbox.state != SandboxState::Queued
}

type SandboxResult = Result<Json<SandboxRecord>, Problem>;

async fn create(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(wait): Query<Wait>,
    IdempotencyKey(key): IdempotencyKey,
    Relayable(relay, request): Relayable<SandboxRequest, false>,
) -> Result<Answer<CreatedOrAccepted<SandboxRecord>>, Problem> {
    let created = daemon.sandboxes.create(&caller, request, key).await?;
    let reply = |view| async move {
        let sandbox = after_waiting(&view, wait.or(SANDBOX_WAIT)).await?;
        let location = format!("/v1/sandboxes/{}", sandbox.id);
        Ok(Reply::new(has_left_queue(&sandbox), sandbox).with_header(LOCATION, location))
    };
    relay.answer(created, reply).await
}

async fn list(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(Filters { labels, states, tenant, owner }): Query<Filters<SandboxState>>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<SandboxRecord>>, Problem> {
    let filter = SandboxFilter { labels, states, tenant, owner, oldest_first: false };
    Ok(Json(daemon.sandboxes.list(&caller, &filter, cursor, limit).await?))
}

async fn show(Call { daemon, caller, id, .. }: Call, Query(wait): Query<Wait>) -> SandboxResult {
    Ok(Json(settled(&daemon.sandboxes.get(&caller, id).await?, wait.or_zero()).await))
}

async fn stop(Call { daemon, caller, id, .. }: Call) -> SandboxResult {
    Ok(Json(daemon.sandboxes.stop(&caller, id).await?))
}

async fn remove(Call { daemon, caller, id, .. }: Call) -> Result<NoContent, Problem> {
    daemon.sandboxes.delete(&caller, id).await?;
    Ok(NoContent)
}

async fn extend(
    Call { daemon, caller, id, .. }: Call,
    JsonBody(request): OptionalJsonBody<ExtendRequest>,
) -> SandboxResult {
    Ok(Json(daemon.sandboxes.extend(&caller, id, request).await?))
}

async fn set_visibility(
    Call { daemon, caller, id, .. }: Call,
    JsonBody(VisibilityRequest { visibility }): JsonBody<VisibilityRequest>,
) -> SandboxResult {
    Ok(Json(daemon.sandboxes.set_visibility(&caller, id, visibility).await?))
}

async fn set_egress(
    Call { daemon, caller, id, .. }: Call,
    JsonBody(request): JsonBody<EgressRequest>,
) -> SandboxResult {
    Ok(Json(daemon.sandboxes.set_egress(&caller, id, request).await?))
}

async fn usage(Call { daemon, caller, id, .. }: Call) -> Result<Json<SandboxUsage>, Problem> {
    Ok(Json(daemon.sandboxes.usage(&caller, id).await?))
}

/// A sandbox that is paused already is left as it is, so the request can be repeated.
async fn pause(
    Call { daemon, caller, id, .. }: Call,
    JsonBody(request): OptionalJsonBody<PauseRequest>,
) -> SandboxResult {
    match daemon.sandboxes.pause(&caller, id, request).await {
        Err(Error::NotRunning(SandboxState::Paused)) => {
            Ok(Json(daemon.sandboxes.get(&caller, id).await?.current()))
        }
        paused => Ok(Json(paused?)),
    }
}

async fn resume(
    Call { daemon, caller, id, .. }: Call,
    Query(wait): Query<Wait>,
    JsonBody(request): OptionalJsonBody<ResumeRequest>,
) -> Result<DoneOrAccepted<SandboxRecord>, Problem> {
    let sandbox =
        after_waiting(&daemon.sandboxes.resume(&caller, id, request).await?, wait.or(SANDBOX_WAIT)).await?;
    Ok(Reply::new(has_left_queue(&sandbox), sandbox))
}

/// A child that did not start is listed with its error.
async fn fork(
    Call { daemon, caller, id, .. }: Call,
    Query(wait): Query<Wait>,
    JsonBody(request): OptionalJsonBody<ForkRequest>,
) -> Result<CreatedOrAccepted<Page<SandboxRecord>>, Problem> {
    let views = daemon.sandboxes.fork(&caller, id, request).await?;
    let children =
        futures_util::future::join_all(views.iter().map(|view| settled(view, wait.or(SANDBOX_WAIT)))).await;
    Ok(Reply::new(children.iter().all(has_left_queue), Page::whole(children)))
}
