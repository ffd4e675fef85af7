//! Creating, finding, feeding, stopping and forgetting tasks.

use std::time::Duration;

use axum::extract::State;
use axum::http::header::LOCATION;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_store::Filter;
use embercell_types::record::{Page, Task};
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::task::TaskView;
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use crate::query::{Query, Target, idempotency_key};
use crate::{App, Payload, Problem};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CancelledTasks")]
pub struct Cancelled {
    cancelled: Vec<Uuid>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "StdinProgress")]
pub struct Fed {
    /// Of the whole input so far.
    pub size_bytes: u64,
}

async fn after_waiting(mut view: TaskView, wait: Duration) -> Result<Task, Problem> {
    if !wait.is_zero() {
        let _ = tokio::time::timeout(wait, view.until_done()).await;
        view.check_still_shared().await?;
    }
    Ok(view.current())
}

pub fn done_or_accepted(done: bool) -> StatusCode {
    if done { StatusCode::OK } else { StatusCode::ACCEPTED }
}

pub async fn create(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
    headers: HeaderMap,
    body: Payload,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    let view = service.submit(&caller, body.json().await?, idempotency_key(&headers)?).await?;
    let task = after_waiting(view, wait).await?;
    Ok((done_or_accepted(task.done), [(LOCATION, format!("/v1/tasks/{}", task.id))], Json(task)))
}

pub async fn show(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    mut query: Query,
) -> Result<Json<Task>, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    Ok(Json(after_waiting(service.task(&caller, target.id).await?, wait).await?))
}

pub async fn list(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Page<Task>>, Problem> {
    let (filter, cursor, limit) = (query.filter()?, query.take("cursor")?, query.limit()?);
    query.finish()?;
    Ok(Json(service.list(&caller, &filter, cursor, limit).await?))
}

pub async fn cancel(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    mut query: Query,
) -> Result<impl IntoResponse, Problem> {
    let wait = query.wait()?;
    query.finish()?;
    service.cancel(&caller, Filter::default(), Some(target.id)).await?;
    let task = after_waiting(service.task(&caller, target.id).await?, wait).await?;
    Ok((done_or_accepted(task.done), Json(task)))
}

pub async fn cancel_matching(
    State(service): App,
    Extension(caller): Extension<Caller>,
    mut query: Query,
) -> Result<Json<Cancelled>, Problem> {
    let filter = query.filter()?;
    query.finish()?;
    if filter == Filter::default() {
        return Err(Problem::invalid("label", "give a filter; ?state=queued,running cancels every task"));
    }
    Ok(Json(Cancelled { cancelled: service.cancel(&caller, filter, None).await? }))
}

pub async fn set_visibility(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
    body: Payload,
) -> Result<Json<Task>, Problem> {
    query.finish()?;
    let VisibilityRequest { visibility } = body.json().await?;
    Ok(Json(service.set_task_visibility(&caller, target.id, visibility).await?))
}

pub async fn forget(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    query: Query,
) -> Result<StatusCode, Problem> {
    query.finish()?;
    service.delete(&caller, target.id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn write_stdin(
    State(service): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    mut query: Query,
    body: Payload,
) -> Result<Json<Fed>, Problem> {
    let (offset, close) = (query.take("offset")?, query.flag("close")?);
    query.finish()?;
    // Input may pause for as long as the task runs.
    let size_bytes = service.write_stdin(&caller, target.id, offset, body.unhurried(), close).await?;
    Ok(Json(Fed { size_bytes }))
}
