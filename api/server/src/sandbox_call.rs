//! What the native and the E2B handlers of one sandbox share.

use std::sync::Arc;
use std::time::Duration;

use aide::OperationInput;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use embercell_policy::Caller;
use embercell_types::sandbox::SandboxRecord;
use embercell_vmm_manager::daemon::Daemon;
use embercell_vmm_manager::sandboxes::{CommandName, CommandView, SandboxView, Session};
use uuid::Uuid;

use crate::problem::{Problem, SNAPSHOT_INCOMPATIBLE};
use crate::query::Target;

pub struct Call {
    pub daemon: Arc<Daemon>,
    pub caller: Caller,
    pub id: Uuid,
    /// The command or the grant that the route names.
    pub part: String,
}

impl FromRequestParts<Arc<Daemon>> for Call {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, daemon: &Arc<Daemon>) -> Result<Self, Problem> {
        let Target { id, path: part } = Target::from_request_parts(parts, daemon).await?;
        let caller = parts.extensions.get::<Caller>().ok_or_else(Problem::no_route)?.clone();
        Ok(Self { daemon: Arc::clone(daemon), caller, id, part })
    }
}

impl Call {
    pub async fn session(&self) -> Result<Session, Problem> {
        Ok(self.daemon.sessions.open(&self.caller, self.id).await?)
    }

    pub fn command_name(&self) -> Result<CommandName, Problem> {
        Ok(self.part.parse()?)
    }

    pub async fn command(&self) -> Result<CommandView, Problem> {
        Ok(self.daemon.sessions.command(&self.caller, self.id, self.command_name()?).await?)
    }
}

impl OperationInput for Call {}

/// Waits until the sandbox is no longer queued, for at most `wait`.
pub async fn settled(view: &SandboxView, wait: Duration) -> SandboxRecord {
    let _ = tokio::time::timeout(wait, view.until_settled()).await;
    view.current()
}

/// Waits for a sandbox that was told to start. Returns an error if it failed to.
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
