//! The running service: its start and its stop.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use embercell_images::Image;
use embercell_images::error::Doing;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::folders::{Folders, remove_orphans};
use super::imports::Imports;
use super::live::Live;
use super::queue::{Queue, Room, Ticket};
use super::quotas::{Intake, Rates};
use super::stdin::Stdin;
use crate::accounts::Accounts;
use crate::baseline::Baseline;
use crate::config::Config;
use crate::egress::Gateway;
use crate::host::{self, Unfit};
use crate::library::Library;
use crate::policy::{Plan, Purpose};
use crate::pool::Pools;
use crate::record::{Runtime, Task};
use crate::request::{TaskRequest, Tier};
use crate::runtime::{Runtimes, Sites};
use crate::sandbox::{Fault, Provider};
use crate::secrets::Secrets;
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
    #[error("the {tier} tier cannot run: {error}")]
    Assets { tier: Tier, error: io::Error },
    #[error("the {tier} tier failed its proof on {runtime}: {fault}. {}", advice(*runtime))]
    Unproven { tier: Tier, runtime: Runtime, fault: Fault },
    #[error("the egress gateway failed its proof: {0}")]
    Gateway(io::Error),
    #[error(transparent)]
    Resume(#[from] super::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn advice(runtime: Runtime) -> String {
    match runtime {
        Runtime::Firecracker => {
            format!(
                "If it is the guest that does not boot, KVM is not usable here. To fix that, {}.",
                host::KVM_REMEDY
            )
        }
        Runtime::Gvisor => "To fix this, install a current runsc with `embercell setup --only runsc`.".into(),
    }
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
    pub(super) library: Library,
    pub(super) imports: Imports,
    pub(super) provider: Arc<Provider>,
    pub(super) pools: Pools,
    pub(super) gateway: Arc<Gateway>,
    pub(super) rates: Rates,
    pub(super) intake: Intake,
    /// The store's count of changes to keys, tenants and secrets, as last seen.
    pub(super) access_changes: watch::Sender<i64>,
    pub(super) queue: Arc<Queue>,
    pub(super) live: Mutex<BTreeMap<Uuid, Arc<Live>>>,
    /// Held from storing a new task until it is in `live`.
    pub(super) handover: tokio::sync::Mutex<()>,
    pub(super) workers: TaskTracker,
    pub(super) stopping: CancellationToken,
    sites: Arc<Sites>,
    /// The folder to remove at the stop.
    pub(super) ephemeral: Option<PathBuf>,
    _lock: File,
}

impl Service {
    /// Takes over `state_dir` and clears what a crash left there. No task runs before [`Self::resume`].
    pub async fn open(
        Options { config, agent, snapshot_dir, ephemeral }: Options,
    ) -> Result<Arc<Self>, StartError> {
        let state_dir = &config.state_dir;
        host::check_root()?;
        let cgroups = host::cgroup_version()?;
        let state_lock = lock_state_dir(state_dir)?;
        let records = if ephemeral { state_dir.join("ephemeral") } else { state_dir.clone() };
        let ephemeral = ephemeral.then(|| records.clone());
        ephemeral.as_deref().map(remove_folder).transpose()?;
        let store = Store::open(&records).await?;
        let folders = Folders::open(&records)?;
        let access_changes = watch::Sender::new(store.access_changes().await?);
        let sites = Sites::open(state_dir, cgroups).await?;
        let runtimes = Runtimes::new(&config, &snapshot_dir, agent, Arc::clone(&sites));
        let (capacity, disk) = (&config.capacity, state_dir.clone());
        let room = Room {
            tasks: u64::MAX,
            cpus: capacity.cpus.unwrap_or_else(|| host::cpus() * CPU_OVERCOMMIT).into(),
            memory_mib: capacity.memory_mib.unwrap_or_else(|| host::memory_mib() / 4 * 3).into(),
            disk_mib: capacity.disk_mib.map_or(u64::MAX, u64::from),
        };
        let library = Library::open(&config, store.clone(), &records)?;
        let provider =
            Arc::new(Provider { catalog: library.catalog.clone(), depot: library.depot.clone(), runtimes });
        Ok(Arc::new(Self {
            pools: Pools::new(&config, Arc::clone(&provider)),
            provider,
            gateway: Gateway::new(&config, Arc::clone(&sites)),
            config,
            store,
            folders,
            library,
            imports: Imports::default(),
            rates: Rates::default(),
            intake: Intake::default(),
            access_changes,
            queue: Queue::new(room, move || host::disk_for_sandboxes_mib(&disk)),
            live: Mutex::default(),
            handover: tokio::sync::Mutex::default(),
            workers: TaskTracker::new(),
            stopping: CancellationToken::new(),
            sites,
            ephemeral,
            _lock: state_lock,
        }))
    }

    /// Picks up the tasks that an earlier run left unfinished, and begins to fill the pools.
    pub async fn resume(self: &Arc<Self>) -> Result<(), StartError> {
        let unfinished = self.store.unfinished_tasks().await?;
        let ids: BTreeSet<String> = unfinished.iter().map(|row| row.task.id.to_string()).collect();
        remove_orphans(&self.folders.inputs, |id| ids.contains(id))?;
        let ids: BTreeSet<String> = self.store.upload_ids(None).await?.iter().map(Uuid::to_string).collect();
        remove_orphans(&self.folders.uploads, |id| ids.contains(id))?;
        for tenant in unfinished.iter().map(|row| &row.task.tenant).collect::<BTreeSet<_>>() {
            self.load_quotas(tenant).await?;
        }
        for Unfinished { task, plan, cancel_requested } in unfinished {
            let ticket = self.ticket_for(&task, &plan);
            let image = self.provider.image_of(plan.profile.shape()).ok().filter(|_| plan.pull.is_none());
            let live = self.enliven(task, plan, image)?;
            // A build's import went with the daemon that had it.
            if cancel_requested || live.plan.purpose != Purpose::Command {
                live.cancel.cancel();
            }
            self.adopt(live, ticket, None);
        }
        self.workers.spawn(Arc::clone(self).keep_house());
        let service = Arc::clone(self);
        let keep_ready = async move {
            tokio::join!(
                service.gateway.keep_running(),
                service.pools.keep(),
                service.provider.runtimes.keep_collecting()
            )
        };
        self.workers.spawn(self.stopping.clone().run_until_cancelled_owned(keep_ready));
        Ok(())
    }

    async fn keep_house(self: Arc<Self>) {
        let [mut seconds, mut minutes] =
            [1, 60].map(|period| tokio::time::interval(Duration::from_secs(period)));
        loop {
            let outcome = tokio::select! {
                () = self.stopping.cancelled() => return,
                _ = seconds.tick() => {
                    self.queue.look_again();
                    self.notice_access_changes().await
                }
                _ = minutes.tick() => {
                    self.imports.expire();
                    // Apart, because removing a large tree takes longer than a revocation may.
                    let service = Arc::clone(&self);
                    self.workers.spawn(async move { service.collect_images().await });
                    self.expire_uploads().await
                }
            };
            if let Err(error) = outcome {
                tracing::error!(%error, "housekeeping failed");
            }
        }
    }

    pub(super) fn enliven(&self, task: Task, plan: Plan, image: Option<Image>) -> io::Result<Live> {
        let stdin = Stdin::open(&self.folders.inputs_of(task.id), plan.job.stdin_open)?;
        let image = image.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Live {
            plan,
            task: watch::Sender::new(task),
            cancel: CancellationToken::new(),
            stdin,
            image,
            export: None,
        })
    }

    /// A task that has its image to import holds no room meanwhile, and holds up no other.
    pub(super) fn ticket_for(&self, task: &Task, plan: &Plan) -> Ticket {
        match plan.pull {
            Some(_) => self.queue.stand_aside(&task.tenant, task.resources),
            None => self.queue.enter(&task.tenant, task.resources),
        }
    }

    /// For the benchmark: runs what `request` asks for, outside the service.
    pub fn baseline(&self, request: TaskRequest) -> Result<Baseline, super::Error> {
        let (plan, image) = self.admit_own(request)?;
        Ok(Baseline { provider: Arc::clone(&self.provider), sites: Arc::clone(&self.sites), image, plan })
    }

    pub fn accounts(&self) -> Accounts<'_> {
        Accounts(&self.store)
    }

    pub fn secrets(&self) -> Secrets<'_> {
        Secrets::new(&self.store, &self.config)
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
        self.library.close().await;
        // This ends the waits on tasks that stay queued.
        lock(&self.live).clear();
        self.pools.drain();
        self.gateway.stop().await;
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
