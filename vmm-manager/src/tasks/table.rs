//! The tasks that this daemon runs, and what other components may ask about them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use embercell_policy::Plan;
use embercell_sys::threads::lock;
use embercell_types::record::Task;
use tokio::sync::watch;
use uuid::Uuid;

use super::live::Live;
use crate::cluster::OwnTasks;
use crate::quotas::{UnfinishedWork, Unrecorded};
use crate::table::Table;

#[derive(Default)]
pub struct TaskTable {
    pub(super) live: Table<Live>,
    /// Held from claiming tasks from a fleet's queue until they are in `live`. Their ids are not known beforehand.
    /// Take it before the lock of an id.
    pub(super) claiming: tokio::sync::Mutex<()>,
    /// The variables in the last plan. They come from its image and its user, so most plans have the same.
    last_env: Mutex<Arc<BTreeMap<String, String>>>,
}

impl TaskTable {
    pub(super) fn share_env(&self, plan: &mut Plan) {
        let mut last_env = lock(&self.last_env);
        if *last_env != plan.job.env {
            *last_env = Arc::clone(&plan.job.env);
        }
        plan.job.env = Arc::clone(&last_env);
    }

    /// Those of `ids` that are this daemon's, including any that it is just taking on.
    pub(super) async fn find_all(&self, ids: &[Uuid]) -> Vec<Arc<Live>> {
        drop(self.claiming.lock().await);
        let mut found = Vec::new();
        for id in ids {
            found.extend(self.live.find(*id).await);
        }
        found
    }
}

#[async_trait]
impl OwnTasks for TaskTable {
    async fn watch(&self, id: Uuid) -> Option<watch::Receiver<Task>> {
        let live = match self.live.get(id) {
            Some(live) => live,
            None => self.find_all(&[id]).await.pop()?,
        };
        Some(live.task.subscribe())
    }
}

impl UnfinishedWork for TaskTable {
    fn add_unrecorded(&self, tenant: &str, sum: &mut Unrecorded) {
        for live in self.live.all() {
            let task = live.task.borrow();
            if task.tenant == tenant && !task.done {
                sum.stream_bytes += task.stored_bytes() + live.appended_bytes();
                sum.inputs.request_bytes += live.plan.request_bytes;
                sum.inputs.uploads.extend(live.plan.uploads.iter().copied());
            }
        }
    }
}
