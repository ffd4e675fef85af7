//! What the daemon holds in memory of one long-lived sandbox.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use embercell_images::Image;
use embercell_policy::config::mib_to_bytes;
use embercell_policy::sandbox::SandboxSpec;
use embercell_runtime::guest::AgentClient;
use embercell_store::SandboxRow;
use embercell_store::audit::{Actor, Event};
use embercell_sys::threads::lock;
use embercell_types::sandbox::{ResumeRequest, SandboxRecord, SandboxState, SandboxUsage, SavedState};
use embercell_types::time::now;
use embercell_types::usage::Consumption;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::commands::Commands;
use super::dirs::{Private, SandboxDir};
use super::grants::Grants;
use crate::egress::EgressCounters;
use crate::task::conclusion::STORE_RETRY;
use crate::task::{Error, Service};

pub const MAX_FILE_CALLS: usize = 32;
pub const MAX_WATCHES: usize = 32;
pub const MAX_TUNNELS: usize = 256;

pub struct SandboxHandle {
    pub dir: SandboxDir,
    /// A change is stored before it is published here.
    pub record: watch::Sender<SandboxRecord>,
    spec: Mutex<Arc<SandboxSpec>>,
    /// Held from reading the record until its change is published.
    pub turn: tokio::sync::Mutex<()>,
    pub presence: watch::Sender<Presence>,
    orders: mpsc::Sender<Order>,
    pub stop: CancellationToken,
    pub stopped_by: OnceLock<Actor>,
    /// The state that it is coming to, from before its guest is halted.
    pub ending: OnceLock<SandboxState>,
    /// Keeps it from being collected while the sandbox is queued.
    pub image: Mutex<Option<Image>>,
    /// What its egress has come to since it last started. The record has all before that.
    pub tally: Mutex<Option<EgressCounters>>,
    pub commands: Commands,
    pub grants: Grants,
    /// Ends the streams that its colleagues have open, when it is unshared or the service stops.
    pub unshared: Mutex<CancellationToken>,
}

pub struct Presence {
    pub phase: Phase,
    open_calls: usize,
    last_call: Instant,
}

#[derive(Clone)]
pub enum Phase {
    /// It is starting, being saved or ending. A call waits to see what comes of that.
    InFlux,
    Running(Arc<Running>),
    /// It has expired, and is frozen until it can be paused.
    Held,
    Paused,
    Ended,
}

/// What calls need of a sandbox that runs. It keeps no machine alive.
pub struct Running {
    pub client: AgentClient,
    pub private: Private,
    pub supervisors: TaskTracker,
    pub file_calls: Arc<Semaphore>,
    pub watches: Arc<Semaphore>,
    pub tunnels: Arc<Semaphore>,
}

impl Running {
    pub fn new(client: AgentClient, private: Private) -> Arc<Self> {
        let [file_calls, watches, tunnels] =
            [MAX_FILE_CALLS, MAX_WATCHES, MAX_TUNNELS].map(|most| Arc::new(Semaphore::new(most)));
        Arc::new(Self { client, private, supervisors: TaskTracker::new(), file_calls, watches, tunnels })
    }
}

pub type Answer<T> = oneshot::Sender<Result<T, Error>>;

pub type Orders = mpsc::Receiver<Order>;

/// What only the keeper can do.
pub enum Order {
    Pause {
        with_memory: bool,
        actor: Actor,
        answer: Answer<()>,
    },
    Resume {
        request: ResumeRequest,
        actor: Actor,
        answer: Answer<()>,
    },
    /// Fills `clone` with the sandbox as it is now.
    Checkpoint {
        clone: SandboxDir,
        with_memory: bool,
        answer: Answer<SavedState>,
    },
    /// Brings a change of its egress to bear.
    Refresh(Answer<()>),
    Measure(Answer<SandboxUsage>),
}

/// While one lives, the sandbox is not idle.
pub struct Awake(Arc<SandboxHandle>);

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.presence.send_if_modified(|presence| {
            (presence.open_calls, presence.last_call) = (presence.open_calls - 1, Instant::now());
            false
        });
    }
}

impl Presence {
    /// How long it must still go unused to have been idle for `idle`.
    pub fn until_idle(&self, idle: Duration) -> Duration {
        if self.open_calls > 0 { idle } else { idle.saturating_sub(self.last_call.elapsed()) }
    }
}

impl SandboxHandle {
    pub fn spec(&self) -> Arc<SandboxSpec> {
        Arc::clone(&lock(&self.spec))
    }

    pub fn state(&self) -> SandboxState {
        self.record.borrow().state
    }

    pub fn enter(&self, phase: Phase) {
        self.presence.send_modify(|presence| (presence.phase, presence.last_call) = (phase, Instant::now()));
    }

    pub fn keep_awake(self: &Arc<Self>) -> Awake {
        self.presence.send_if_modified(|presence| {
            presence.open_calls += 1;
            false
        });
        Awake(Arc::clone(self))
    }

    /// If it is idle, calls wait from this moment on.
    pub fn doze_off(&self, idle: Duration) -> bool {
        self.presence.send_if_modified(|presence| {
            let is_idle = presence.until_idle(idle).is_zero();
            if is_idle {
                presence.phase = Phase::InFlux;
            }
            is_idle
        })
    }

    /// An extension that is under way is waited for.
    pub async fn has_expired(&self) -> bool {
        let _turn = self.turn.lock().await;
        self.record.borrow().expires_at.is_some_and(|time| time <= now())
    }

    /// The keeper takes orders one at a time, and each of its steps has a deadline.
    pub async fn order<T>(&self, order: impl FnOnce(Answer<T>) -> Order) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        let _ = self.orders.send(order(answer)).await;
        answered.await.unwrap_or_else(|_| match self.record.borrow().done {
            true => Err(Error::NotRunning(self.state())),
            false => Err(Error::ShuttingDown),
        })
    }
}

impl Service {
    pub(super) fn open_handle(
        &self,
        record: SandboxRecord,
        spec: SandboxSpec,
    ) -> (Arc<SandboxHandle>, Orders) {
        let ((orders, inbox), dir) = (mpsc::channel(16), self.lasting.dirs.of(record.id));
        let phase = if record.done { Phase::Ended } else { Phase::InFlux };
        let handle = SandboxHandle {
            commands: Commands::new(dir.commands(), 2 * mib_to_bytes(self.config().limits.output_mib)),
            grants: Grants::open(dir.grants()),
            dir,
            record: watch::Sender::new(record),
            spec: Mutex::new(Arc::new(spec)),
            turn: Default::default(),
            presence: watch::Sender::new(Presence { phase, open_calls: 0, last_call: Instant::now() }),
            orders,
            stop: CancellationToken::new(),
            stopped_by: OnceLock::new(),
            ending: OnceLock::new(),
            image: Mutex::default(),
            tally: Mutex::default(),
            unshared: Mutex::new(self.stopping.child_token()),
        };
        (Arc::new(handle), inbox)
    }

    /// Stores a change, with its audit entry if it returns one, and then publishes it. It must not be cancelled.
    pub(super) async fn update(
        &self,
        handle: &SandboxHandle,
        used: Option<&Consumption>,
        change: impl FnOnce(&mut SandboxRecord, &mut SandboxSpec) -> Result<Option<Event>, Error>,
    ) -> Result<(), Error> {
        let _turn = handle.turn.lock().await;
        let (mut record, mut spec) = (handle.record.borrow().clone(), SandboxSpec::clone(&handle.spec()));
        let event = change(&mut record, &mut spec)?;
        let row = SandboxRow { record: &record, spec: &spec, output_bytes: handle.commands.held_bytes() };
        self.store.sandboxes().update(row, event, used).await?;
        *lock(&handle.spec) = Arc::new(spec);
        handle.record.send_replace(record);
        Ok(())
    }

    /// For what has happened, whether or not it can be stored. Returns false if the service stops first.
    pub(super) async fn update_with_retry(
        &self,
        handle: &SandboxHandle,
        used: Option<&Consumption>,
        change: impl Fn(&mut SandboxRecord) -> Option<Event>,
    ) -> bool {
        while let Err(error) = self.update(handle, used, |record, _| Ok(change(record))).await {
            if matches!(error, Error::DiskFull) && self.disk.release_reserve() {
                continue;
            }
            tracing::error!(sandbox_id = %handle.record.borrow().id, %error, "cannot store a sandbox's state");
            if self.stopping.run_until_cancelled(tokio::time::sleep(STORE_RETRY)).await.is_none() {
                return false;
            }
        }
        true
    }
}
