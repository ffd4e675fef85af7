//! The running service: its start, its proof that sandboxes work, and its stop.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_images::Catalog;
use embercell_images::error::Doing;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::folders::{Folders, remove_orphans};
use super::live::Live;
use super::queue::{Queue, Room};
use super::stdin::Stdin;
use crate::config::Config;
use crate::host::{self, Unfit};
use crate::policy::{self, Caller, Plan};
use crate::record::Task;
use crate::request::TaskRequest;
use crate::runtime::Sites;
use crate::runtime::firecracker::Firecracker;
use crate::sandbox::{Fault, Provider};
use crate::store::{Store, StoreError, Unfinished};
use crate::util::{lock, make_private_folder, remove_folder};

/// Tasks mostly wait, so by default each host CPU serves this many guest CPUs.
const CPU_OVERCOMMIT: u32 = 4;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Host(#[from] Unfit),
    #[error("another Embercell is using the state_dir {}", .0.display())]
    InUse(PathBuf),
    #[error(
        "a request with all the defaults would be refused ({0}); run `embercell setup`, or mend [defaults]"
    )]
    Defaults(super::Error),
    #[error("KVM is not usable, or the guest does not boot on it: {0}. To fix this, {remedy}.", remedy = host::KVM_REMEDY)]
    NoBoot(Fault),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Options {
    pub config: Config,
    /// The static program that is PID 1 of every guest.
    pub agent: &'static [u8],
    /// Several services may share one.
    pub snapshot_dir: PathBuf,
    /// Forget all tasks and keys, at the start and at the stop.
    pub ephemeral: bool,
}

pub struct Service {
    pub(super) config: Config,
    pub(super) store: Store,
    pub(super) folders: Folders,
    pub(super) provider: Provider,
    pub(super) room: Room,
    pub(super) queue: Arc<Queue>,
    pub(super) live: Mutex<BTreeMap<Uuid, Arc<Live>>>,
    /// Held from storing a new task until it is in `live`.
    pub(super) handover: tokio::sync::Mutex<()>,
    pub(super) workers: TaskTracker,
    pub(super) stopping: CancellationToken,
    sites: Arc<Sites>,
    /// The folder to remove at the stop.
    ephemeral: Option<PathBuf>,
    _lock: File,
}

impl Service {
    /// Takes over `state_dir` and clears what a crash left there. No task runs before [`Self::resume`].
    pub async fn open(
        Options { config, agent, snapshot_dir, ephemeral }: Options,
    ) -> Result<Arc<Self>, StartError> {
        let state_dir = &config.state_dir;
        host::check_for_microvms(state_dir)?;
        let state_lock = lock_state_dir(state_dir)?;
        let records = if ephemeral { state_dir.join("ephemeral") } else { state_dir.clone() };
        let ephemeral = ephemeral.then(|| records.clone());
        ephemeral.as_deref().map(remove_folder).transpose()?;
        let store = Store::open(&records).await?;
        let folders = Folders::open(&records)?;
        let sites = Sites::open(state_dir).await?;
        let firecracker = match Firecracker::new(&config, &snapshot_dir, agent, Arc::clone(&sites)) {
            Ok(firecracker) => firecracker,
            Err(error) => {
                sites.close().await;
                return Err(error.into());
            }
        };
        let room = Room {
            cpus: config.capacity.cpus.unwrap_or_else(|| host::cpus() * CPU_OVERCOMMIT),
            memory_mib: config.capacity.memory_mib.unwrap_or_else(|| host::memory_mib() / 4 * 3),
        };
        Ok(Arc::new(Self {
            provider: Provider { catalog: Catalog::new(&config.assets_dir), firecracker },
            config,
            store,
            folders,
            room,
            queue: Queue::new(room),
            live: Mutex::default(),
            handover: tokio::sync::Mutex::default(),
            workers: TaskTracker::new(),
            stopping: CancellationToken::new(),
            sites,
            ephemeral,
            _lock: state_lock,
        }))
    }

    /// Starts and destroys the sandbox that a default request would get.
    pub async fn prove(&self) -> Result<(), StartError> {
        let (plan, _) = self.admit(TaskRequest::default()).map_err(StartError::Defaults)?;
        self.provider.start(&plan.profile).await.map_err(StartError::NoBoot)?.destroy().await;
        Ok(())
    }

    /// Picks up the tasks that an earlier run left unfinished.
    pub async fn resume(self: &Arc<Self>) -> Result<(), StartError> {
        let unfinished = self.store.unfinished_tasks().await?;
        let ids: BTreeSet<String> = unfinished.iter().map(|row| row.task.id.to_string()).collect();
        remove_orphans(&self.folders.inputs, |id| ids.contains(id))?;
        let ids: BTreeSet<String> = self.store.upload_ids().await?.into_iter().collect();
        remove_orphans(&self.folders.uploads, |id| ids.contains(id))?;
        for Unfinished { caller, task, plan, cancel_requested } in unfinished {
            let live = self.enliven(caller, task, plan)?;
            if cancel_requested {
                live.cancel.cancel();
            }
            self.adopt(live);
        }
        let service = Arc::clone(self);
        self.workers.spawn(async move {
            let mut minutes = tokio::time::interval(Duration::from_secs(60));
            while service.stopping.run_until_cancelled(minutes.tick()).await.is_some() {
                service.expire_uploads().await;
            }
        });
        Ok(())
    }

    pub(super) fn enliven(&self, caller: Caller, task: Task, plan: Plan) -> io::Result<Live> {
        let stdin = Stdin::open(&self.folders.inputs_of(task.id), plan.job.stdin_open)?;
        Ok(Live { caller, plan, task: watch::Sender::new(task), cancel: CancellationToken::new(), stdin })
    }

    pub(super) fn admit(&self, request: TaskRequest) -> Result<(Plan, policy::Inputs), super::Error> {
        let (name, catalog) = (policy::image_name(&request, &self.config), &self.provider.catalog);
        let Some(image) = catalog.get(name)? else {
            return Err(
                policy::Refusal::UnknownImage { name: name.to_owned(), known: catalog.names()? }.into()
            );
        };
        let (plan, inputs) = policy::admit(request, &(&image).into(), &self.config)?;
        if !self.room.holds(plan.profile.size()) {
            let Room { cpus, memory_mib } = self.room;
            let offered = format!("{cpus} CPU and {memory_mib} MiB memory in all");
            return Err(policy::Refusal::TooLarge { offered }.into());
        }
        Ok((plan, inputs))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub async fn check_ready(&self) -> Result<(), super::Error> {
        if self.stopping.is_cancelled() {
            return Err(super::Error::ShuttingDown);
        }
        Ok(self.store.check().await?)
    }

    /// Ends the running tasks, and returns once no sandbox is left.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.workers.close();
        self.workers.wait().await;
        // This ends the waits on tasks that stay queued.
        lock(&self.live).clear();
        self.sites.close().await;
    }

    /// The last step, once no caller is left to answer.
    pub async fn close(&self) {
        self.stop().await;
        self.store.close().await;
        if let Some(Err(error)) = self.ephemeral.as_deref().map(remove_folder) {
            tracing::error!(%error, "cannot erase the tasks");
        }
    }

    /// Whether `state_dir` has any, be they in use or left by a crash.
    pub fn has_sandboxes(state_dir: &Path) -> bool {
        Sites::any_in(state_dir)
    }
}

fn lock_state_dir(state_dir: &Path) -> Result<File, StartError> {
    make_private_folder(state_dir)?;
    let path = state_dir.join("lock");
    let file = File::create(&path).at("make", &path)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(StartError::InUse(state_dir.to_owned())),
        Err(TryLockError::Error(error)) => Ok(Err(error).at("lock", &path)?),
    }
}
