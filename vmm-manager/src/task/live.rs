//! What the daemon holds in memory of a task that is not done.

use std::sync::{Arc, OnceLock};

use embercell_images::Image;
use embercell_policy::Plan;
use embercell_types::record::Task;
use tokio::sync::{OnceCell, watch};
use tokio_util::sync::CancellationToken;

use super::build::Export;
use super::stdin::Stdin;

pub struct Live {
    pub plan: Plan,
    /// The plan once its image has been pulled, if it had one to pull.
    pub settled: OnceLock<Plan>,
    /// Changed only by the task's own lifecycle. A state is stored before it is published here.
    pub task: watch::Sender<Task>,
    pub cancel: CancellationToken,
    pub stdin: Stdin,
    /// Keeps it from being collected.
    pub image: OnceLock<Image>,
    /// For a build.
    pub export: Option<Arc<Export>>,
    /// These two are for a fleet. Whether it is known to count against its tenant's quotas there.
    pub is_reserved: bool,
    pub has_inputs: OnceCell<()>,
}

impl Live {
    pub fn settled_plan(&self) -> &Plan {
        self.settled.get().unwrap_or(&self.plan)
    }

    pub fn current(&self) -> Task {
        self.task.borrow().clone()
    }
}
