//! Keeps an [`AgentClient`] connected to its agent. A connection is replaced whenever it breaks or falls silent.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use embercell_protocol::Error;
use embercell_protocol::message::Answer;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::client::AgentClient;
use super::dial::{self, Connection};
use super::fault::{Fault, not_started};
use crate::machines::Machine;

/// A connection that is silent for this long is pinged, and after as long again it is replaced.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// An agent that drops this many connections in a row, each within a heartbeat, is given up.
const MAX_QUICK_DROPS: u32 = 8;

/// Dropping it fails every call of its client.
pub struct AgentConnection {
    client: AgentClient,
    commands: mpsc::UnboundedSender<Command>,
    _driver: AbortOnDropHandle<()>,
}

enum Command {
    Redial,
    /// Closes the connection. The driver answers once the guest has closed its end too.
    HangUp(oneshot::Sender<Disconnected>),
}

/// While this exists, the host has no connection to the guest.
pub struct Disconnected {
    _end: oneshot::Sender<()>,
}

impl Deref for AgentConnection {
    type Target = AgentClient;

    fn deref(&self) -> &AgentClient {
        &self.client
    }
}

impl Drop for AgentConnection {
    fn drop(&mut self) {
        self.client.fail(Fault::Lost("it no longer runs".into()));
    }
}

impl AgentConnection {
    /// Connects, and then checks the machine's boundary. `has_work` says that a tenant's processes may be running.
    pub async fn connect(machine: Arc<Machine>, client: AgentClient, has_work: bool) -> Result<Self, Fault> {
        let fault =
            |error: io::Error| if has_work { Fault::Lost(error.to_string()) } else { not_started(error) };
        let dialing = dial::first(|| machine.dial(), machine.until_reset());
        let connected = if has_work {
            machine.unless_idle(dialing).await
        } else {
            machine.within_deadline(dialing).await
        };
        let (Connection { stream: first, version }, was_reset) = connected.map_err(fault)?;
        client.set_peer(machine.monitor(), version);
        let (commands, received) = mpsc::unbounded_channel();
        let driver = Driver { machine: Arc::clone(&machine), client: client.clone() };
        let driving =
            async move { driver.client.fail(driver.stay_connected(first, was_reset, received).await) };
        let connection = Self { client, commands, _driver: AbortOnDropHandle::new(tokio::spawn(driving)) };
        machine.check_boundary().await.map_err(fault)?;
        Ok(connection)
    }

    pub fn redial(&self) {
        let _ = self.commands.send(Command::Redial);
    }

    pub async fn hang_up(&self) -> Result<Disconnected, Fault> {
        let (sender, disconnected) = oneshot::channel();
        let _ = self.commands.send(Command::HangUp(sender));
        disconnected.await.map_err(|_| Fault::Agent("it did not let go of its connection".into()))
    }
}

struct Driver {
    machine: Arc<Machine>,
    client: AgentClient,
}

impl Driver {
    async fn stay_connected(
        &self,
        mut connection: UnixStream,
        mut was_reset: bool,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> Fault {
        let machine = &self.machine;
        let mut quick_drops = 0;
        loop {
            let connected = Instant::now();
            let ending = tokio::select! {
                error = self.serve(&mut connection) => Err(error),
                () = machine.until_reset(), if !was_reset => {
                    was_reset = true;
                    Err(Error::Closed)
                }
                Some(command) = commands.recv() => Ok(command),
            };
            match ending {
                Ok(Command::Redial) => drop(connection),
                Ok(Command::HangUp(caller)) => self.stay_disconnected(connection, caller).await,
                Err(error) => {
                    drop(connection);
                    quick_drops = if connected.elapsed() < HEARTBEAT { quick_drops + 1 } else { 0 };
                    if !error.is_transient() || quick_drops == MAX_QUICK_DROPS {
                        return Fault::Agent(error.to_string());
                    }
                    tracing::debug!(machine_id = machine.id(), %error, "reconnecting to the agent");
                }
            }
            connection = match machine.unless_idle(dial::race(|| machine.dial())).await {
                Ok(connection) => connection.stream,
                Err(error) => return Fault::Lost(error.to_string()),
            };
        }
    }

    async fn stay_disconnected(&self, mut connection: UnixStream, caller: oneshot::Sender<Disconnected>) {
        let close = async move {
            // An error means that the other end has gone already.
            let _ = connection.shutdown().await;
            let _ = tokio::io::copy(&mut connection, &mut tokio::io::sink()).await;
            Ok(())
        };
        if self.machine.within_deadline(close).await.is_ok() {
            let (end, ended) = oneshot::channel();
            let _ = caller.send(Disconnected { _end: end });
            let _ = ended.await;
        }
    }

    async fn serve(&self, connection: &mut UnixStream) -> Error {
        let heard = AtomicBool::new(false);
        let on_frame = |answer: Option<Answer>| {
            heard.store(true, Ordering::Relaxed);
            answer.into_iter().for_each(|answer| self.client.deliver(answer));
        };
        tokio::select! {
            error = self.client.link().run(connection, self.client.reconnect(), on_frame) => error,
            () = self.until_silent(&heard) => Error::Io(io::ErrorKind::TimedOut.into()),
        }
    }

    async fn until_silent(&self, heard: &AtomicBool) {
        // Until the sandbox is claimed, its pool checks that it answers.
        self.machine.priority().until_raised().await;
        let mut pinged = false;
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            match (heard.swap(false, Ordering::Relaxed) | self.machine.was_frozen(), pinged) {
                (true, _) => pinged = false,
                (false, true) => return,
                (false, false) => {
                    self.client.ping();
                    pinged = true;
                }
            }
        }
    }
}
