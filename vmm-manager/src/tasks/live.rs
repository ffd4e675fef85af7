//! What the daemon holds in memory of a task that is not done. Thousands may be queued, so it is kept small.

use std::io;
use std::sync::{Arc, OnceLock};

use embercell_images::Image;
use embercell_policy::{Plan, SharedInput};
use embercell_types::record::Task;
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;
use uuid::Uuid;

use super::root_export::RootExport;
use super::stdin::Stdin;
use crate::cluster::Blobs;
use crate::folders::{Folders, MANIFEST, STDIN};

pub struct Live {
    pub plan: Plan,
    /// The plan once its image has been pulled, if it had one to pull.
    pub settled: OnceLock<Box<Plan>>,
    /// Only the task's driver changes it. A state is stored before it is published here.
    pub task: watch::Sender<Task>,
    pub cancel: CancellationToken,
    /// Only with `stdin_open`. Any other input never changes, and so needs no state.
    open_stdin: Option<Arc<Stdin>>,
    /// Keeps the image from being collected.
    pub image: OnceLock<Image>,
    /// For a build.
    pub export: Option<Arc<RootExport>>,
    /// Whether the store is known to count it against its tenant's quotas.
    pub is_reserved: bool,
    /// Of the request that submitted it to this daemon.
    pub request_id: Option<Box<str>>,
    has_inputs: OnceCell<()>,
}

impl Live {
    pub fn new(task: Task, plan: Plan, image: Option<Image>, folders: &Folders) -> io::Result<Self> {
        let open_stdin = plan.job.stdin_open.then(|| Stdin::open(&folders.inputs_of(task.id), true));
        Ok(Self {
            open_stdin: open_stdin.transpose()?.map(Arc::new),
            plan,
            settled: OnceLock::new(),
            task: watch::Sender::new(task),
            cancel: CancellationToken::new(),
            image: image.map_or_else(OnceLock::new, OnceLock::from),
            export: None,
            is_reserved: false,
            request_id: None,
            has_inputs: OnceCell::new(),
        })
    }

    pub fn id(&self) -> Uuid {
        self.task.borrow().id
    }

    /// Names the task in the log. A span takes too much memory for each queued task to keep one.
    pub fn span(&self) -> Span {
        tracing::error_span!("task", request_id = self.request_id.as_deref(), task_id = %self.id())
    }

    pub fn settled_plan(&self) -> &Plan {
        self.settled.get().map_or(&self.plan, |plan| plan)
    }

    pub fn current(&self) -> Task {
        self.task.borrow().clone()
    }

    pub fn stdin(&self, folders: &Folders) -> io::Result<Arc<Stdin>> {
        match &self.open_stdin {
            Some(stdin) => Ok(Arc::clone(stdin)),
            None => Stdin::open(&folders.inputs_of(self.id()), false).map(Arc::new),
        }
    }

    /// The input that may have come after the request, and so is not in the plan.
    pub fn appended_bytes(&self) -> u64 {
        self.open_stdin.as_deref().map_or(0, Stdin::size_bytes)
    }

    /// Returns once its inputs are on this host.
    pub async fn fetch_inputs(&self, blobs: &Blobs) -> io::Result<()> {
        self.has_inputs.get_or_try_init(|| self.fetch(blobs, &self.plan.shared_inputs)).await.map(drop)
    }

    /// For a task that ends on a node where it never ran.
    pub async fn fetch_inputs_for_receipt(&self, blobs: &Blobs) -> io::Result<()> {
        if self.has_inputs.initialized() {
            return Ok(());
        }
        let needed =
            self.plan.shared_inputs.iter().filter(|input| [MANIFEST, STDIN].contains(&input.name.as_str()));
        self.fetch(blobs, &Vec::from_iter(needed.cloned())).await
    }

    async fn fetch(&self, blobs: &Blobs, inputs: &[SharedInput]) -> io::Result<()> {
        if inputs.is_empty() {
            return Ok(());
        }
        blobs.fetch_inputs(self.id(), inputs).await?;
        self.open_stdin.as_deref().map_or(Ok(()), Stdin::read_size_again)
    }
}
