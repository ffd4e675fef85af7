//! Hands new sandboxes over to an SDK. The SDK learns an id only once the sandbox runs, so a sandbox
//! that it never receives is deleted.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use embercell_policy::Caller;
use embercell_types::sandbox::SandboxState;
use embercell_vmm_manager::cluster::Routed;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::error::Error;
use embercell_vmm_manager::sandboxes::SandboxView;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::shapes::described;
use crate::Problem;
use crate::sandbox_call::after_waiting;

/// With the usual start timeout, this ends just before an SDK gives up.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(45);

/// What an SDK needs to use a sandbox that has been told to start.
pub async fn when_running(daemon: &Daemon, caller: &Caller, view: &SandboxView) -> Result<Value, Problem> {
    let sandbox = after_waiting(view, QUEUE_TIMEOUT + daemon.config().start_timeout()).await?;
    if sandbox.state == SandboxState::Queued {
        let why = "it did not start in time: the host is full, the tenant is at its quota, or its image must first be imported";
        return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "sandbox_not_ready", why));
    }
    let [control, traffic] = daemon.port_tokens.e2b_tokens(caller, sandbox.id).await?;
    let mut answer = described(&sandbox, &daemon.config());
    (answer["envdAccessToken"], answer["trafficAccessToken"]) = (control.into(), traffic.into());
    Ok(answer)
}

async fn running_or_deleted(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    view: &SandboxView,
) -> Result<Value, Problem> {
    let outcome = when_running(daemon, caller, view).await;
    if outcome.is_err() {
        daemon.sandboxes.delete(caller, view.current().id).await?;
    }
    outcome
}

/// Returns the outcome for each sandbox that `make` makes. If the caller hangs up, it deletes them.
pub async fn deliver<Making>(
    daemon: Arc<Daemon>,
    caller: Caller,
    make: impl FnOnce(Arc<Daemon>, Caller) -> Making,
) -> Result<Routed<Vec<Result<Value, Problem>>>, Problem>
where
    Making: Future<Output = Result<Routed<Vec<SandboxView>>, Error>> + Send + 'static,
{
    let making = make(Arc::clone(&daemon), caller.clone());
    let (mut answer, answered) = oneshot::channel();
    let work = async move {
        let views = match making.await {
            Ok(Routed::Here(views)) => views,
            Ok(Routed::Elsewhere(node)) => return drop(answer.send(Ok(Routed::Elsewhere(node)))),
            Err(error) => return drop(answer.send(Err(error.into()))),
        };
        let starting = join_all(views.iter().map(|view| running_or_deleted(&daemon, &caller, view)));
        let is_delivered = tokio::select! {
            outcomes = starting => answer.send(Ok(Routed::Here(outcomes))).is_ok(),
            () = answer.closed() => false,
        };
        if !is_delivered {
            join_all(views.iter().map(|view| daemon.sandboxes.delete(&caller, view.current().id))).await;
        }
    };
    tokio::spawn(work.in_current_span());
    answered.await.map_err(|_| Error::ShuttingDown)?
}
