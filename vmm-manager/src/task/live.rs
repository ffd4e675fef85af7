//! What the daemon holds in memory of a task that is not done.

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::stdin::Stdin;
use crate::policy::Plan;
use crate::record::Task;

pub struct Live {
    pub plan: Plan,
    /// Changed only by the task's own lifecycle. A state is stored before it is published here.
    pub task: watch::Sender<Task>,
    pub cancel: CancellationToken,
    pub stdin: Stdin,
}

impl Live {
    pub fn current(&self) -> Task {
        self.task.borrow().clone()
    }
}
