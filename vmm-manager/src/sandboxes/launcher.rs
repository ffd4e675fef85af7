//! Starts commands in running sandboxes, each with its entry in the audit log.

use std::io;
use std::path::Path;
use std::sync::Arc;

use embercell_policy::config::Current;
use embercell_store::audit::{Actor, Event};
use embercell_store::{Idempotency, Store};
use embercell_types::request::CommandLine;
use embercell_types::sandbox::CommandRequest;
use uuid::Uuid;

use super::command::Command;
use super::commands::CommandName;
use super::handle::{Running, SandboxHandle};
use super::pending_audit::PendingAudit;
use super::supervision::NewCommand;
use crate::error::Error;

/// With more entries waiting, a command waits for the audit log, and is refused if that cannot be written.
const MAX_UNAUDITED: usize = 10_000;

pub struct Launcher {
    config: Current,
    store: Store,
    pending_audit: PendingAudit,
}

impl Launcher {
    /// `records` is the folder that has `store`.
    pub async fn open(config: Current, store: Store, records: &Path) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { config, pending_audit: PendingAudit::open(records, &store).await?, store }))
    }

    /// On return the command is stored and on its way to the guest. If a command was started with the same
    /// idempotency key, it returns that one instead.
    pub(super) async fn launch(
        self: &Arc<Self>,
        handle: &Arc<SandboxHandle>,
        running: &Arc<Running>,
        request: CommandRequest,
        actor: Actor,
        idempotency: Option<Idempotency>,
    ) -> Result<Arc<Command>, Error> {
        let spec = handle.spec();
        let main = matches!(actor, Actor::Sandbox { .. });
        let mut shared_env = running.private.tokens.variables(&spec.plan.access.secrets);
        shared_env.extend(running.private.env.clone());
        let command_spec =
            spec.plan.command_spec(request, &running.private.accounts, shared_env, &self.config.get())?;
        let id = Uuid::now_v7();
        let started = Event::command_started(actor, &handle.record.borrow(), id, &command_spec);

        let launcher = Arc::clone(self);
        let handle = Arc::clone(handle);
        let guest = Arc::clone(running);
        let span = tracing::Span::current();
        // Among the supervisors, so that a pause or an end waits for it.
        let launch = running.supervisors.spawn_blocking(move || {
            let _span = span.entered();
            launcher.pending_audit.around(id, started, || {
                let command = NewCommand { id, command_spec, main, idempotency }.start(&handle, &guest)?;
                let is_new = command.record.borrow().id == id;
                Ok((command, is_new))
            })
        });
        launch.await.map_err(io::Error::from)?
    }

    /// Does nothing if the sandbox has none, or has started it before.
    pub(super) async fn launch_main(self: &Arc<Self>, handle: &Arc<SandboxHandle>, running: &Arc<Running>) {
        let argv = handle.spec().plan.job.argv.clone();
        if argv.is_empty() || handle.commands.find(CommandName::Main).is_ok() {
            return;
        }
        let request = CommandRequest {
            command: Some(CommandLine::Argv(argv)),
            stdin_open: Some(true),
            background: Some(true),
            ..CommandRequest::default()
        };
        if let Err(error) =
            self.launch(handle, running, request, Actor::Sandbox { sandbox: handle.id() }, None).await
        {
            tracing::warn!(%error, "cannot start a sandbox's main command");
        }
    }

    pub(super) fn has_audit_backlog(&self) -> bool {
        self.pending_audit.count() >= MAX_UNAUDITED
    }

    /// Moves the waiting entries into the audit log. It must not be cancelled.
    pub async fn commit_audit(&self) -> Result<(), Error> {
        self.pending_audit.commit(&self.store).await
    }
}
