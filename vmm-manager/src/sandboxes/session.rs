//! A call that goes into a running sandbox.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use embercell_policy::{Caller, Refusal, check_terminal_size};
use embercell_protocol::message::{FailureKind, Window};
use embercell_runtime::guest::{Answered, Fault, Tunnel};
use embercell_store::audit::Actor;
use embercell_sys::threads::lock;
use embercell_types::accounts::Account;
use embercell_types::sandbox::{CommandRecord, CommandRequest, ResumeRequest, SandboxState, TerminalSize};
use futures_util::{Stream, StreamExt};
use nix::sys::signal::Signal;
use uuid::Uuid;

use super::command::Command;
use super::commands::CommandName;
use super::handle::{Awake, DriverCall, MAX_TUNNELS, Phase, Running, SandboxHandle};
use super::launcher::Launcher;
use super::output::CommandView;
use super::registry::Registry;
use crate::disk::Disk;
use crate::error::Error;
use crate::idempotency::idempotency_of;
use crate::shutdown::Shutdown;

const LAST_ANSWER: Duration = Duration::from_secs(5);

/// While it or a clone of it lives, the sandbox is not idle.
#[derive(Clone)]
pub struct Session {
    launcher: Arc<Launcher>,
    pub(super) disk: Disk,
    shutdown: Shutdown,
    pub(super) handle: Arc<SandboxHandle>,
    pub(super) running: Arc<Running>,
    actor: Actor,
    _awake: Arc<Awake>,
}

pub struct Sessions {
    pub(crate) registry: Arc<Registry>,
    pub(crate) launcher: Arc<Launcher>,
}

impl Sessions {
    /// Waits for a sandbox that is starting, and resumes a paused one if it has `auto_resume`.
    pub async fn open(&self, caller: &Caller, id: Uuid) -> Result<Session, Error> {
        let (handle, as_tenant) = self.registry.get_to_use(caller, id).await?;
        let awake = Arc::new(handle.keep_awake());
        let actor = Actor::from(caller);
        let mut phase = self.registry.until_settled(&handle).await?;
        if matches!(phase, Phase::Paused | Phase::Held) && handle.record.borrow().lifetime.auto_resume {
            embercell_policy::sandbox::check_renewal(
                &handle.spec().plan,
                &as_tenant,
                &self.registry.config.get(),
            )?;
            handle
                .call_driver(|answer| DriverCall::Resume {
                    request: ResumeRequest::default(),
                    actor: actor.clone(),
                    answer,
                })
                .await?;
            phase = self.registry.until_settled(&handle).await?;
        }
        match phase {
            Phase::Running(running) => Ok(Session {
                launcher: Arc::clone(&self.launcher),
                disk: self.registry.disk.clone(),
                shutdown: self.registry.shutdown.clone(),
                handle,
                running,
                actor,
                _awake: awake,
            }),
            Phase::Held => Err(Error::Held),
            _ => Err(Error::NotRunning(handle.state())),
        }
    }

    /// It needs no running sandbox.
    pub async fn command(&self, caller: &Caller, id: Uuid, name: CommandName) -> Result<CommandView, Error> {
        let handle = self.registry.get(caller, id).await?;
        let unshared = lock(&handle.unshared).clone();
        let record = handle.record.borrow().clone();
        // It may have been unshared before the token was taken.
        if !caller.scope().shows(&record) {
            return Err(Error::NotFound("sandbox"));
        }
        Ok(CommandView::new(
            handle.commands.find(name)?,
            if caller.controls(&record) { self.registry.shutdown.stopping.clone() } else { unshared },
        ))
    }

    /// Newest first.
    pub async fn commands(&self, caller: &Caller, id: Uuid) -> Result<Vec<CommandRecord>, Error> {
        let commands = self.registry.get(caller, id).await?.commands.all();
        Ok(commands.iter().rev().map(|command| command.record.borrow().clone()).collect())
    }
}

impl Session {
    /// A call that the sandbox's pause or end cut short says so.
    pub(super) fn explain(&self, error: impl Into<Error>) -> Error {
        let phase = self.handle.presence.borrow().phase.clone();
        let is_current = matches!(phase, Phase::Running(now) if Arc::ptr_eq(&now, &self.running));
        let ending = self.handle.ending.get().filter(|state| **state != SandboxState::Error);
        match (error.into(), ending) {
            (Error::Sandbox(_), _) if self.shutdown.stopping.is_cancelled() => Error::ShuttingDown,
            (Error::Sandbox(_), Some(state)) => Error::NotRunning(*state),
            (Error::Sandbox(_), _) if !is_current && self.handle.dir.saved_folder().exists() => {
                Error::NotRunning(SandboxState::Paused)
            }
            (other, _) => other,
        }
    }

    /// Returns when the sandbox is paused or ends.
    pub async fn until_over(&self) -> Error {
        self.explain(self.running.client.until_failed().await)
    }

    /// With no name, the sandbox's own user.
    pub fn account(&self, name: Option<&str>) -> Result<Account, Error> {
        Ok(self.handle.spec().plan.account(name, &self.running.private.accounts)?)
    }

    /// On return the command is on its way. Its record tells whether it started.
    pub async fn run(
        &self,
        request: CommandRequest,
        idempotency_key: Option<String>,
    ) -> Result<CommandView, Error> {
        self.disk.check().await?;
        if self.launcher.has_audit_backlog() {
            let launcher = Arc::clone(&self.launcher);
            self.shutdown.detached(async move { launcher.commit_audit().await }).await?;
        }
        if let Some(state) = self.handle.ending.get() {
            return Err(Error::NotRunning(*state));
        }
        let idempotency = idempotency_key.map(|key| idempotency_of(key, &request));
        let command = self
            .launcher
            .launch(&self.handle, &self.running, request, self.actor.clone(), idempotency)
            .await?;
        Ok(CommandView::new(command, self.shutdown.stopping.clone()))
    }

    /// The commands that run now, oldest first.
    pub fn commands(&self) -> impl Iterator<Item = CommandView> {
        self.handle
            .commands
            .unfinished()
            .map(|command| CommandView::new(command, self.shutdown.stopping.clone()))
    }

    fn running_command(&self, name: CommandName) -> Result<Arc<Command>, Error> {
        let command = self.handle.commands.find(name)?;
        let done = command.record.borrow().done;
        if done { Err(Error::CommandEnded) } else { Ok(command) }
    }

    fn outcome(&self, answered: Answered<()>) -> Result<(), Error> {
        match answered.map_err(|fault| self.explain(fault))? {
            Err(failure) if failure.kind == FailureKind::Internal => {
                Err(Fault::Agent(failure.message).into())
            }
            outcome => outcome.map_err(|_| Error::CommandEnded),
        }
    }

    /// To the command's process group. SIGKILL goes to all that descends from it.
    pub async fn signal(&self, name: CommandName, signal: &str) -> Result<(), Error> {
        let signal = format!("SIG{}", signal.to_ascii_uppercase().trim_start_matches("SIG"));
        let signal: Signal = signal
            .parse()
            .map_err(|_| Refusal::invalid("signal", "must be the name of one, such as SIGTERM"))?;
        self.outcome(
            self.running.client.handle(self.running_command(name)?.process).signal(signal as u8).await,
        )
    }

    pub async fn resize(&self, name: CommandName, size: TerminalSize) -> Result<(), Error> {
        let TerminalSize { rows, columns } = check_terminal_size(size, "")?;
        let command = self.running_command(name)?;
        if !command.record.borrow().terminal {
            return Err(Refusal::invalid("command", "has no terminal").into());
        }
        self.outcome(self.running.client.handle(command.process).resize(Window { rows, columns }).await)
    }

    /// Waits while the command does not read. Returns how many bytes of input it has had.
    pub async fn write_stdin(
        &self,
        name: CommandName,
        offset: Option<u64>,
        body: impl Stream<Item = io::Result<Bytes>>,
        close: bool,
    ) -> Result<u64, Error> {
        let command = self.running_command(name).map_err(|error| match error {
            Error::CommandEnded => Error::StdinClosed,
            other => other,
        })?;
        if !command.record.borrow().stdin_open {
            return Err(Error::StdinClosed);
        }
        let writing = async {
            let process_handle = self.running.client.handle(command.process);
            let mut body = pin!(body);
            let mut stdin_feed = command.stdin_feed.lock().await;
            let size_bytes = stdin_feed.size(&process_handle).await?;
            let mut position = offset.unwrap_or(size_bytes);
            if position > size_bytes {
                return Err(Error::OffsetPastEnd { size_bytes });
            }
            while let Some(bytes) = body.next().await.transpose().map_err(Error::BodyBroken)? {
                position = stdin_feed.write(&process_handle, position, bytes).await?;
            }
            if close {
                stdin_feed.close(&process_handle).await
            } else {
                stdin_feed.size(&process_handle).await
            }
        };
        let mut view = CommandView::new(Arc::clone(&command), self.shutdown.stopping.clone());
        tokio::select! {
            biased;
            size = writing => size.map_err(|error| self.explain(error)),
            error = self.until_over() => Err(error),
            // An end that this very input brings about may overtake the answer to it.
            () = async { view.until(|_| false).await; tokio::time::sleep(LAST_ANSWER).await } => Err(Error::StdinClosed),
        }
    }

    pub async fn connect(&self, port: u16) -> Result<Tunnel, Error> {
        let too_many = |_| Error::TooMany { what: "connections to its ports", most: MAX_TUNNELS };
        let permit = Arc::clone(&self.running.tunnels).try_acquire_owned().map_err(too_many)?;
        let tunnel = Tunnel::open(&self.running.client, port, (permit, self.handle.keep_awake())).await;
        tunnel.map_err(|fault| self.explain(fault))?.map_err(|_| Error::PortClosed(port))
    }
}
