//! The running service: its start and its stop.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use embercell_images::Image;
use embercell_policy::Plan;
use embercell_policy::config::{Config, Current};
use embercell_runtime::baseline::Baseline;
use embercell_runtime::guest::{Fault, Provider};
use embercell_runtime::machines::{HostAllocator, Runtimes};
use embercell_runtime::pool::Pools;
use embercell_store::audit::Event;
use embercell_store::{Store, StoreError};
use embercell_sys::files::remove_folder;
use embercell_sys::host::{self, Unfit};
use embercell_sys::state_lock::StateLock;
use embercell_sys::threads::lock;
use embercell_types::record::{Runtime, Task};
use embercell_types::request::{TaskRequest, Tier};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;
use uuid::Uuid;

use super::custody::Custody;
use super::disk::Disk;
use super::fleet::Fleet;
use super::folders::Folders;
use super::imports::Imports;
use super::lasting::Lasting;
use super::live::Live;
use super::outcome::Outcome;
use super::queue::{Reservation, Scheduler};
use super::quotas::{Intake, Rates};
use super::refusals::Refusals;
use super::stdin::Stdin;
use crate::accounts::Accounts;
use crate::capacity::host_capacity;
use crate::egress::Gateway;
use crate::library::ImageService;
use crate::metrics::Metrics;
use crate::nodes::Nodes;
use crate::receipt::Signer;
use crate::secrets::Secrets;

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
    #[error("object_store_url: cannot use the bucket: {0}")]
    Bucket(io::Error),
    #[error("every node needs the fleet's key in its secrets_key_file: {0}")]
    SecretsKey(super::Error),
    #[error(
        "this node lost its lease, and has stopped its sandboxes; start it again once it can reach the database"
    )]
    LeaseLost,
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

/// What becomes of the tasks that are running when the service stops.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ShutdownMode {
    /// They end as `error`, and no sandbox is left.
    End,
    /// They run on, for the next daemon to adopt.
    Leave,
}

pub struct Service {
    pub(super) own: Weak<Self>,
    /// Absent on a single host.
    pub(super) fleet: Option<Fleet>,
    pub(super) config: watch::Sender<Arc<Config>>,
    /// Why the last reload was refused, if it was.
    pub(super) reload_error: Mutex<Option<String>>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) store: Store,
    pub(super) folders: Folders,
    pub(super) disk: Disk,
    pub(super) signer: Signer,
    pub(super) library: Mutex<Arc<ImageService>>,
    pub(super) imports: Imports,
    pub(super) provider: Arc<Provider>,
    pub(super) pools: Pools,
    pub(super) gateway: Arc<Gateway>,
    pub(super) rates: Rates,
    pub(super) refusals: Refusals,
    pub(super) intake: Intake,
    /// The store's count of changes to keys, tenants and secrets, as last seen.
    pub(super) access_changes: watch::Sender<i64>,
    pub(super) queue: Arc<Scheduler>,
    pub(super) live: Mutex<BTreeMap<Uuid, Arc<Live>>>,
    pub(super) lasting: Lasting,
    /// Held from storing a new task until it is in `live`.
    pub(super) handover: tokio::sync::Mutex<()>,
    /// Of the running tasks that an earlier daemon left, until they are taken over.
    pub(super) custodies: Mutex<BTreeMap<Uuid, Custody>>,
    /// One for each task that is not done.
    pub(super) attempts: TaskTracker,
    pub(super) workers: TaskTracker,
    /// No task is accepted or leaves the queue. `stopping` implies it.
    pub(super) draining: CancellationToken,
    pub(super) stopping: CancellationToken,
    pub(super) allocator: Arc<HostAllocator>,
    /// The folder to remove at the stop.
    pub(super) ephemeral: Option<PathBuf>,
    _lock: StateLock,
}

impl Service {
    /// Takes over `state_dir` and clears the strays there. No task is started or adopted before [`Self::resume`].
    pub async fn open(
        Options { config, agent, snapshot_dir, ephemeral }: Options,
    ) -> Result<Arc<Self>, StartError> {
        let state_dir = &config.state_dir;
        host::check_root()?;
        let cgroups = host::cgroup_version()?;
        let state_lock = StateLock::take(state_dir)?.ok_or_else(|| StartError::InUse(state_dir.clone()))?;
        let records = if ephemeral { state_dir.join("ephemeral") } else { state_dir.clone() };
        let ephemeral = ephemeral.then(|| records.clone());
        ephemeral.as_deref().map(remove_folder).transpose()?;
        let disk = Disk::new(&records);
        if disk.is_full() {
            // A start writes too, and only a running server can delete tasks.
            disk.release_reserve();
        }
        let store =
            if ephemeral.is_some() { Store::open(&records).await? } else { Store::named_by(&config).await? };
        let folders = Folders::open(&records)?;
        let key_file = config.receipt_key_file.clone().filter(|_| ephemeral.is_none());
        let key_file = key_file.unwrap_or(records.join("receipts.key"));
        if !key_file.exists() && !store.is_shared() && !store.tasks().oldest_finished(1).await?.is_empty() {
            let file = key_file.display();
            tracing::warn!(%file, "the key that signed the stored receipts is missing, so a new one is made");
        }
        let signer = Signer::open(&key_file)?;
        let library = ImageService::open(&config, store.clone(), &records)?;
        let fleet = Fleet::join(&config, &store, &signer.public_key()).await?;
        let access_changes = watch::Sender::new(store.tenants().changes_since(0).await?.0.cast_signed());
        let mut unfinished = store.tasks().unfinished().await?;
        unfinished.retain(|row| Outcome::find(&folders, &row.task).is_none());
        let custodies = Custody::find_all(state_dir, &unfinished)?;
        let lasting = Lasting::open(state_dir, &records, &store).await?;
        let spared = custodies.values().map(|one| one.machine.clone()).chain(lasting.machines());
        let allocator = HostAllocator::open(state_dir, cgroups, &Vec::from_iter(spared)).await?;
        let stopping =
            fleet.as_ref().map_or_else(CancellationToken::new, |fleet| fleet.membership.lost.child_token());
        let (room, measured) = (host_capacity(&config.capacity), disk.clone());
        let (config, metrics) = (watch::Sender::new(Arc::new(config)), Arc::<Metrics>::default());
        let current = Current::following(&config);
        let runtimes = Runtimes::new(&current, &snapshot_dir, agent, Arc::clone(&allocator));
        let provider = Arc::new(Provider {
            catalog: library.catalog.clone(),
            image_store: library.image_store.clone(),
            runtimes,
        });
        Ok(Arc::new_cyclic(|own| Self {
            own: own.clone(),
            fleet,
            pools: Pools::new(&current, Arc::clone(&provider)),
            provider,
            gateway: Gateway::new(&current, Arc::clone(&allocator), Arc::clone(&metrics)),
            disk,
            config,
            reload_error: Mutex::default(),
            metrics,
            store,
            folders,
            signer,
            library: Mutex::new(Arc::new(library)),
            imports: Imports::default(),
            rates: Rates::default(),
            refusals: Refusals::default(),
            intake: Intake::default(),
            access_changes,
            queue: Scheduler::new(room, move || measured.for_sandboxes_mib()),
            live: Mutex::default(),
            lasting,
            handover: tokio::sync::Mutex::default(),
            custodies: Mutex::new(custodies),
            attempts: TaskTracker::new(),
            workers: TaskTracker::new(),
            draining: stopping.child_token(),
            stopping,
            allocator,
            ephemeral,
            _lock: state_lock,
        }))
    }

    /// Picks up the tasks that an earlier run left unfinished, and begins to fill the pools.
    pub async fn resume(self: &Arc<Self>) -> Result<(), StartError> {
        self.store.audit().add(Event::server_started(&self.config(), &self.receipt_key().id())).await?;
        self.take_over_unfinished().await?;
        if let Some(fleet) = &self.fleet {
            self.update_report(fleet).await;
        }
        self.workers.spawn(Arc::clone(self).keep_house());
        let service = Arc::clone(self);
        let keep_ready = async move {
            tokio::join!(
                service.gateway.keep_running(),
                service.pools.keep(),
                service.keep_retention(),
                service.keep_proving(),
                service.keep_fleet(),
                service.provider.runtimes.keep_collecting()
            )
        };
        self.workers.spawn(self.stopping.clone().run_until_cancelled_owned(Box::pin(keep_ready)));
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
                    self.disk.keep_reserve();
                    self.notice_access_changes().await.and(self.audit_commands().await)
                }
                _ = minutes.tick() => {
                    self.note_skipped_refusals().await;
                    self.lasting.dirs.collect_images();
                    // Apart, because removing a large tree takes longer than a revocation may.
                    let service = Arc::clone(&self);
                    self.workers.spawn(async move { service.collect_images().await });
                    self.expire_imports().await.and(self.expire_uploads().await)
                }
            };
            match outcome {
                // The lease's keeper tells of that.
                Ok(()) | Err(super::Error::Outage(_)) => {}
                Err(error) => tracing::error!(%error, "housekeeping failed"),
            }
        }
    }

    /// On a task of its own, so that a caller who hangs up cannot leave it half done.
    pub(super) async fn detached<T: Send + 'static, Work>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> Work,
    ) -> Result<T, super::Error>
    where
        Work: Future<Output = Result<T, super::Error>> + Send + 'static,
    {
        self.workers.spawn(work(Arc::clone(self)).in_current_span()).await.map_err(io::Error::from)?
    }

    pub(super) fn load(&self, task: Task, plan: Plan, image: Option<Image>) -> io::Result<Live> {
        let stdin = Stdin::open(&self.folders.inputs_of(task.id), plan.job.stdin_open)?;
        let image = image.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Live {
            plan,
            settled: OnceLock::new(),
            task: watch::Sender::new(task),
            cancel: CancellationToken::new(),
            stdin,
            image,
            export: None,
            is_reserved: false,
            has_inputs: Default::default(),
        })
    }

    /// A task that has its image to import holds no room meanwhile, and holds up no other. Nor does one that
    /// has yet to get its seat in a fleet.
    pub(super) fn ticket_for(&self, tenant: &str, plan: &Plan) -> Reservation {
        let size = plan.profile.shape().size();
        match plan.pull.is_some() || self.fleet.is_some() {
            true => self.queue.enter_blocked(tenant, size),
            false => self.queue.enter(tenant, size),
        }
    }

    /// For the benchmark: runs what `request` asks for, outside the service.
    pub fn baseline(&self, request: TaskRequest) -> Result<Baseline, super::Error> {
        let (plan, image) = self.admit_own(request, &self.config())?;
        Ok(Baseline {
            provider: Arc::clone(&self.provider),
            allocator: Arc::clone(&self.allocator),
            image,
            plan,
        })
    }

    /// As it is now. A reload may replace it.
    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.config.borrow())
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    pub fn accounts(&self) -> Accounts<'_> {
        Accounts(&self.store)
    }

    pub fn nodes(&self) -> Nodes<'_> {
        Nodes(&self.store)
    }

    /// Returns once this node has lost its lease, and so has begun to stop. On a single host, it never does.
    pub async fn until_lease_is_lost(&self) {
        match &self.fleet {
            Some(fleet) => fleet.membership.lost.cancelled().await,
            None => std::future::pending().await,
        }
    }

    pub fn check_lease(&self) -> Result<(), StartError> {
        let is_lost = self.fleet.as_ref().is_some_and(|fleet| fleet.membership.lost.is_cancelled());
        if is_lost { Err(StartError::LeaseLost) } else { Ok(()) }
    }

    pub fn secrets(&self) -> Secrets<'_> {
        Secrets::new(&self.store, &self.config())
    }

    /// Starts no further task, and returns once none is running or `drain_seconds` have passed.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.attempts.close();
        let patience = Duration::from_secs(self.config().drain_seconds.into());
        let _ = tokio::time::timeout(patience, self.attempts.wait()).await;
    }

    /// Returns once no sandbox is left but those that are to run on.
    pub async fn stop(&self, mode: ShutdownMode) {
        if mode == ShutdownMode::Leave && self.check_lease().is_ok() {
            self.allocator.leave();
        }
        self.stopping.cancel();
        // In this order, because a worker may hand over one more task.
        for tracker in [&self.workers, &self.attempts] {
            tracker.close();
            tracker.wait().await;
        }
        self.library().close().await;
        // This ends the waits on tasks that stay queued.
        lock(&self.live).clear();
        self.lasting.clear();
        self.pools.drain();
        self.gateway.stop().await;
        self.allocator.close().await;
    }

    /// The last step, once no caller is left to answer.
    pub async fn close(&self) {
        self.stop(ShutdownMode::End).await;
        self.note_skipped_refusals().await;
        if let Err(error) = self.audit_commands().await {
            tracing::error!(%error, "cannot put the last commands in the audit log");
        }
        if let Some(fleet) = &self.fleet {
            let has_work =
                async { !self.store.placements().ids_here().await.is_ok_and(|places| places.is_empty()) };
            fleet.membership.end(self.allocator.is_leaving() && has_work.await).await;
        }
        self.store.close().await;
        if let Some(Err(error)) = self.ephemeral.as_deref().map(remove_folder) {
            tracing::error!(%error, "cannot erase the tasks");
        }
    }

    pub fn is_disk_full(state_dir: &Path) -> bool {
        state_dir.exists() && Disk::new(state_dir).is_full()
    }

    /// Whether `state_dir` has any, be they in use or left by a crash.
    pub fn has_sandboxes(state_dir: &Path) -> bool {
        HostAllocator::folders_in(state_dir).is_ok_and(|folders| !folders.is_empty())
    }
}
