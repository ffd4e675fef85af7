//! Creating, finding, changing, pausing, forking and ending sandboxes.

use std::time::Duration;

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_store::SandboxFilter;
use embercell_types::record::Page;
use embercell_types::sandbox::{SandboxRecord, SandboxState, SandboxUsage};
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::task::SandboxView;

use super::{Call, USUAL_WAIT_SECONDS};
use crate::problem::SNAPSHOT_INCOMPATIBLE;
use crate::query::{Query, idempotency_key};
use crate::{App, Payload, Problem};

type Shown = Result<Json<SandboxRecord>, Problem>;

async fn settled(view: &SandboxView, wait: Duration) -> SandboxRecord {
    let _ = tokio::time::timeout(wait, view.until_settled()).await;
    view.current()
}

/// For one that has been told to start. That it has failed to is an error.
pub async fn after_waiting(view: &SandboxView, wait: Duration) -> Result<SandboxRecord, Problem> {
    let sandbox = settled(view, wait).await;
    let Some(error) = &sandbox.error else { return Ok(sandbox) };
    let (status, code) = match error.code.as_str() {
        SNAPSHOT_INCOMPATIBLE => (StatusCode::CONFLICT, SNAPSHOT_INCOMPATIBLE),
        "sandbox_start_failed" | "sandbox_lost" | "agent_failed" | "host_failed" => {
            (StatusCode::BAD_GATEWAY, "sandbox_failed")
        }
        _ => (StatusCode::CONFLICT, "sandbox_not_started"),
    };
    Err(Problem::new(status, code, format!("sandbox {}: {}", sandbox.id, error.message)))
}

fn unless_queued<'a>(
    status: StatusCode,
    sandboxes: impl IntoIterator<Item = &'a SandboxRecord>,
) -> StatusCode {
    if sandboxes.into_iter().any(|one| one.state == SandboxState::Queued) {
        StatusCode::ACCEPTED
    } else {
        status
    }
}

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
    headers: HeaderMap,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait_or(USUAL_WAIT_SECONDS)?;
    query.finish()?;
    let view =
        service.create_sandbox(&caller, body.optional_json().await?, idempotency_key(&headers)?).await?;
    let sandbox = after_waiting(&view, wait).await?;
    let location = [(LOCATION, format!("/v1/sandboxes/{}", sandbox.id))];
    Ok((unless_queued(StatusCode::CREATED, [&sandbox]), location, Json(sandbox)))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<SandboxRecord>>, Problem> {
    let (tenant, owner, cursor, limit) =
        (query.take("tenant")?, query.take("owner")?, query.take("cursor")?, query.limit()?);
    let filter = SandboxFilter {
        labels: query.labels()?,
        states: query.states()?,
        tenant,
        owner,
        oldest_first: false,
    };
    query.finish()?;
    Ok(Json(service.sandboxes(&caller, &filter, cursor, limit).await?))
}

pub async fn show(Call { service, caller, id, .. }: Call, mut query: Query) -> Shown {
    let wait = query.wait()?;
    query.finish()?;
    Ok(Json(settled(&service.sandbox(&caller, id).await?, wait).await))
}

pub async fn stop(Call { service, caller, id, .. }: Call, query: Query) -> Shown {
    query.finish()?;
    Ok(Json(service.stop_sandbox(&caller, id).await?))
}

pub async fn remove(Call { service, caller, id, .. }: Call, query: Query) -> Result<StatusCode, Problem> {
    query.finish()?;
    service.delete_sandbox(&caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn extend(Call { service, caller, id, .. }: Call, query: Query, body: Payload) -> Shown {
    query.finish()?;
    Ok(Json(service.extend_sandbox(&caller, id, body.optional_json().await?).await?))
}

pub async fn set_visibility(Call { service, caller, id, .. }: Call, query: Query, body: Payload) -> Shown {
    query.finish()?;
    let VisibilityRequest { visibility } = body.json().await?;
    Ok(Json(service.set_sandbox_visibility(&caller, id, visibility).await?))
}

pub async fn set_egress(Call { service, caller, id, .. }: Call, query: Query, body: Payload) -> Shown {
    query.finish()?;
    Ok(Json(service.set_sandbox_egress(&caller, id, body.json().await?).await?))
}

pub async fn usage(
    Call { service, caller, id, .. }: Call,
    query: Query,
) -> Result<Json<SandboxUsage>, Problem> {
    query.finish()?;
    Ok(Json(service.sandbox_usage(&caller, id).await?))
}

/// One that is paused already is left as it is, so the request can be repeated.
pub async fn pause(Call { service, caller, id, .. }: Call, query: Query, body: Payload) -> Shown {
    query.finish()?;
    match service.pause_sandbox(&caller, id, body.optional_json().await?).await {
        Err(Error::NotRunning(SandboxState::Paused)) => {
            Ok(Json(service.sandbox(&caller, id).await?.current()))
        }
        paused => Ok(Json(paused?)),
    }
}

pub async fn resume(
    Call { service, caller, id, .. }: Call,
    mut query: Query,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait_or(USUAL_WAIT_SECONDS)?;
    query.finish()?;
    let sandbox =
        after_waiting(&service.resume_sandbox(&caller, id, body.optional_json().await?).await?, wait).await?;
    Ok((unless_queued(StatusCode::OK, [&sandbox]), Json(sandbox)))
}

/// A child that did not start is listed with its error.
pub async fn fork(
    Call { service, caller, id, .. }: Call,
    mut query: Query,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait_or(USUAL_WAIT_SECONDS)?;
    query.finish()?;
    let views = service.fork(&caller, id, body.optional_json().await?).await?;
    let children = futures_util::future::join_all(views.iter().map(|view| settled(view, wait))).await;
    Ok((unless_queued(StatusCode::CREATED, &children), Json(Page::whole(children))))
}
