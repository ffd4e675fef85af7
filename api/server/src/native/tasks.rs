//! Creating, finding, feeding, stopping and forgetting tasks.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, State};
use axum::http::header::LOCATION;
use axum::response::NoContent;
use axum::{Extension, Json};
use embercell_policy::Caller;
use embercell_store::Filter;
use embercell_types::record::{Page, State as TaskState, Task};
use embercell_types::request::TaskRequest;
use embercell_types::visibility::VisibilityRequest;
use embercell_vmm_manager::cluster::Routed;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::tasks::TaskView;
use schemars::JsonSchema;
use serde::Serialize;
use uuid::Uuid;

use super::content::{DoneOrAccepted, Reply, StdinProgress, Streamed};
use super::parameters::{Filters, Paging, Wait, WriteStdin};
use super::routes::Routes;
use crate::body::JsonBody;
use crate::query::{IdempotencyKey, Query, Target};
use crate::relay::{Answer, Relayable};
use crate::{App, Payload, Problem};

pub fn routes() -> Routes<Arc<Daemon>> {
    Routes::new()
        .post("/v1/tasks", create)
        .named("create_task", "Run a command in a fresh sandbox")
        .get("/v1/tasks", list)
        .named("list_tasks", "List tasks, newest first")
        .post("/v1/tasks/cancel", cancel_matching)
        .named("cancel_tasks", "Stop every task that matches the filters, of which one is required")
        .get("/v1/tasks/{id}", show)
        .named("get_task", "Show a task, as soon as it is done or the wait is over")
        .patch("/v1/tasks/{id}", set_visibility)
        .named("set_task_visibility", "Share a task with its tenant, or make it private")
        .delete("/v1/tasks/{id}", forget)
        .named("delete_task", "Forget a task that is done")
        .post("/v1/tasks/{id}/cancel", cancel)
        .named("cancel_task", "Stop a task")
        .post("/v1/tasks/{id}/stdin", write_stdin)
        .named("write_stdin", "Append to the input of a task with stdin_open")
}

fn task_filter(Filters { labels, states, tenant, owner }: Filters<TaskState>) -> Filter {
    Filter { labels, states, tenant, owner }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CancelledTasks")]
struct Cancelled {
    cancelled: Vec<Uuid>,
}

async fn after_waiting(mut view: TaskView, wait: Duration) -> Result<Task, Problem> {
    if !wait.is_zero() {
        let _ = tokio::time::timeout(wait, view.until_done()).await;
        view.check_still_shared().await?;
    }
    Ok(view.current())
}

async fn create(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(wait): Query<Wait>,
    IdempotencyKey(key): IdempotencyKey,
    Relayable(relay, request): Relayable<TaskRequest>,
) -> Result<Answer<DoneOrAccepted<Task>>, Problem> {
    let submitted = daemon.tasks.submit(&caller, request, key).await?;
    let reply = |view| async move {
        let task = after_waiting(view, wait.or_zero()).await?;
        let location = format!("/v1/tasks/{}", task.id);
        Ok(Reply::new(task.done, task).with_header(LOCATION, location))
    };
    relay.answer(submitted, reply).await
}

async fn show(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    Query(wait): Query<Wait>,
) -> Result<Json<Task>, Problem> {
    Ok(Json(after_waiting(daemon.tasks.get(&caller, target.id).await?, wait.or_zero()).await?))
}

async fn list(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(filters): Query<Filters<TaskState>>,
    Query(Paging { cursor, limit }): Query<Paging<Uuid>>,
) -> Result<Json<Page<Task>>, Problem> {
    Ok(Json(daemon.tasks.list(&caller, &task_filter(filters), cursor, limit).await?))
}

async fn cancel(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    Query(wait): Query<Wait>,
) -> Result<DoneOrAccepted<Task>, Problem> {
    daemon.tasks.cancel(&caller, Filter::default(), Some(target.id)).await?;
    let task = after_waiting(daemon.tasks.get(&caller, target.id).await?, wait.or_zero()).await?;
    Ok(Reply::new(task.done, task))
}

async fn cancel_matching(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    Query(filters): Query<Filters<TaskState>>,
) -> Result<Json<Cancelled>, Problem> {
    let filter = task_filter(filters);
    if filter == Filter::default() {
        return Err(Problem::invalid("label", "give a filter; ?state=queued,running cancels every task"));
    }
    Ok(Json(Cancelled { cancelled: daemon.tasks.cancel(&caller, filter, None).await? }))
}

async fn set_visibility(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    JsonBody(VisibilityRequest { visibility }): JsonBody<VisibilityRequest>,
) -> Result<Json<Task>, Problem> {
    Ok(Json(daemon.tasks.set_visibility(&caller, target.id, visibility).await?))
}

async fn forget(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
) -> Result<NoContent, Problem> {
    daemon.tasks.delete(&caller, target.id).await?;
    Ok(NoContent)
}

async fn write_stdin(
    State(daemon): App,
    Extension(caller): Extension<Caller>,
    target: Target,
    Query(WriteStdin { offset, close }): Query<WriteStdin>,
    Streamed(relay): Streamed,
) -> Result<Answer<Json<StdinProgress>>, Problem> {
    if let Routed::Elsewhere(node) = daemon.tasks.locate_stdin(&caller, target.id).await? {
        return relay.pass_on(&node).await.map(Answer::Relayed);
    }
    let body = Payload::from_request(relay.0, &daemon).await?;
    // Input may pause for as long as the task runs.
    let size_bytes =
        daemon.tasks.write_stdin(&caller, target.id, offset, body.chunks_without_deadline(), close).await?;
    Ok(Answer::Own(Json(StdinProgress { size_bytes })))
}
