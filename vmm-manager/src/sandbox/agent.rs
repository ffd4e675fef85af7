//! Calls the agent, over a connection that is replaced whenever it breaks or falls silent.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use embercell_protocol::Error;
use embercell_protocol::link::Link;
use embercell_protocol::message::{Answer, Call, ProcessId, Reply, Request};
use tokio::net::UnixStream;
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::pace::PATIENCE;
use super::{Fault, dial};
use crate::runtime::Machine;
use crate::util::{lock, printable};

/// A connection that is silent for one of these is pinged, and after one more it is replaced.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// The id of pings, whose answers nobody awaits.
const PING: u64 = 0;
/// An agent that drops this many connections in a row, each within a heartbeat, is given up.
const MAX_QUICK_DROPS: u32 = 8;

pub struct Agent {
    shared: Arc<Shared>,
    processes: AtomicU64,
    _driver: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Shared {
    link: Link,
    calls: Mutex<Calls>,
    fault: SetOnce<Fault>,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    unanswered: BTreeMap<u64, (Request, oneshot::Sender<Reply>)>,
    /// Leads to the current connection.
    outbox: Option<mpsc::UnboundedSender<Call>>,
}

impl Calls {
    fn send(&self, id: u64, request: Request) {
        if let Some(outbox) = &self.outbox {
            let _ = outbox.send(Call { id, request });
        }
    }
}

impl Agent {
    /// `next_process` is the first id that the agent has not been given.
    pub async fn connect(machine: Arc<Machine>, link: Link, next_process: ProcessId) -> io::Result<Self> {
        let (first, was_reset) =
            machine.within_deadline(dial::first(|| machine.dial(), machine.until_reset())).await?;
        let shared = Arc::new(Shared { link, ..Shared::default() });
        let driver = tokio::spawn({
            let shared = Arc::clone(&shared);
            async move {
                let _ = shared.fault.set(shared.stay_connected(&machine, first, was_reset).await);
            }
        });
        Ok(Self { shared, processes: AtomicU64::new(next_process), _driver: AbortOnDropHandle::new(driver) })
    }

    pub fn link(&self) -> &Link {
        &self.shared.link
    }

    pub fn next_process_id(&self) -> ProcessId {
        self.processes.fetch_add(1, Ordering::Relaxed)
    }

    pub async fn guard<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            fault = self.shared.fault.wait() => Err(fault.clone()),
        }
    }

    /// For an answer that may take any time. The caller sets the deadline.
    pub async fn call(&self, request: Request) -> Result<Reply, Fault> {
        let (sender, reply) = oneshot::channel();
        {
            let mut calls = lock(&self.shared.calls);
            calls.last_id += 1;
            let id = calls.last_id;
            calls.send(id, request.clone());
            calls.unanswered.insert(id, (request, sender));
        }
        self.guard(async { reply.await.map_err(|_| Fault::Lost("its connection is gone".into())) }).await
    }

    /// For an answer that should come at once.
    pub async fn ask(&self, request: Request) -> Result<Reply, Fault> {
        let reply = tokio::time::timeout(PATIENCE, self.call(request)).await;
        reply.map_err(|_| Fault::Agent("it left a call unanswered".into()))?
    }

    /// For a request that can only be done.
    pub async fn order(&self, request: Request) -> Result<(), Fault> {
        match self.ask(request).await? {
            Reply::Done => Ok(()),
            other => Err(unexpected(other)),
        }
    }
}

pub fn unexpected(reply: Reply) -> Fault {
    Fault::Agent(match reply {
        Reply::Failed(failure) => printable(&failure.message, 500),
        _ => "it gave the wrong kind of answer".into(),
    })
}

impl Shared {
    async fn stay_connected(
        &self,
        machine: &Machine,
        mut connection: UnixStream,
        mut was_reset: bool,
    ) -> Fault {
        let mut quick_drops = 0;
        loop {
            let connected = Instant::now();
            let error = tokio::select! {
                error = self.serve(machine, connection) => error,
                () = machine.until_reset(), if !was_reset => {
                    was_reset = true;
                    Error::Closed
                }
            };
            quick_drops = if connected.elapsed() < HEARTBEAT { quick_drops + 1 } else { 0 };
            if !error.is_transient() || quick_drops == MAX_QUICK_DROPS {
                return Fault::Agent(error.to_string());
            }
            tracing::debug!(sandbox = machine.id(), %error, "reconnecting to the agent");
            connection = match machine.within_deadline(dial::race(|| machine.dial())).await {
                Ok(connection) => connection,
                Err(error) => return Fault::Lost(error.to_string()),
            };
        }
    }

    async fn serve(&self, machine: &Machine, connection: UnixStream) -> Error {
        let (sender, outbox) = mpsc::unbounded_channel();
        {
            let mut calls = lock(&self.calls);
            calls.outbox = Some(sender);
            calls.unanswered.iter().for_each(|(id, (request, _))| calls.send(*id, request.clone()));
        }
        let heard = AtomicBool::new(false);
        let on_frame = |answer: Option<Answer>| {
            heard.store(true, Ordering::Relaxed);
            if let Some(Answer { id, reply }) = answer
                && let Some((_, caller)) = lock(&self.calls).unanswered.remove(&id)
            {
                let _ = caller.send(reply);
            }
        };
        tokio::select! {
            error = self.link.run(connection, outbox, on_frame) => error,
            () = self.until_silent(machine, &heard) => Error::Io(io::ErrorKind::TimedOut.into()),
        }
    }

    async fn until_silent(&self, machine: &Machine, heard: &AtomicBool) {
        // Until then, it is its pool that checks on it.
        machine.priority().until_raised().await;
        let mut pinged = false;
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            match (heard.swap(false, Ordering::Relaxed) | machine.was_held(), pinged) {
                (true, _) => pinged = false,
                (false, true) => return,
                (false, false) => {
                    lock(&self.calls).send(PING, Request::Ping);
                    pinged = true;
                }
            }
        }
    }
}
