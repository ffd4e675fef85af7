//! What a caller can do with existing tasks. Another owner's task is not found, unless it is shared.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use embercell_policy::Caller;
use embercell_policy::config::Current;
use embercell_store::audit::Event;
use embercell_store::{Filter, Store};
use embercell_types::receipt::Envelope;
use embercell_types::record::{Page, Task};
use embercell_types::tenancy::Role;
use embercell_types::visibility::Visibility;
use futures_util::Stream;
use futures_util::stream::BoxStream;
use tokio::sync::watch;
use tokio::time::timeout;
use uuid::Uuid;

use super::driver::Drivers;
use super::table::TaskTable;
use super::view::TaskView;
use crate::admission::Admission;
use crate::cluster::{Blobs, Cluster, Location, Routed, answer_peer};
use crate::disk::Disk;
use crate::error::Error;
use crate::folders::Folders;
use crate::quotas::QuotaEnforcer;
use crate::scheduler::Scheduler;
use crate::shutdown::Shutdown;
use crate::tenants::Tenants;

/// A page ends early once its tasks are this large.
const PAGE_BYTES: u64 = 8 << 20;

/// How long a write to a task's input waits for a node to claim the task.
const WAIT_FOR_A_NODE: Duration = Duration::from_secs(3600);
/// Nothing signals to this node that another has claimed a task, unless it was submitted here.
const LOOK_FOR_NODE_EVERY: Duration = Duration::from_secs(1);

pub struct Tasks {
    pub(crate) config: Current,
    pub(crate) store: Store,
    pub(crate) folders: Folders,
    pub(crate) disk: Disk,
    pub(crate) shutdown: Shutdown,
    pub(crate) tenants: Arc<Tenants>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) quotas: Arc<QuotaEnforcer>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) drivers: Arc<Drivers>,
}

impl Tasks {
    pub(super) fn table(&self) -> &Arc<TaskTable> {
        &self.drivers.table
    }

    pub async fn get(&self, caller: &Caller, id: Uuid) -> Result<TaskView, Error> {
        let (mut task, is_live, visibility) = self.find(caller, id).await?;
        if !is_live && !task.borrow().done {
            let stored = task.borrow().clone();
            let copy;
            (copy, task) = watch::channel(stored);
            Arc::clone(&self.cluster).follow(copy, Arc::clone(self.table()) as _).await;
        }
        let colleague = (!caller.controls(&*task.borrow())).then(|| (caller.clone(), self.store.clone()));
        Ok(TaskView {
            task,
            visibility,
            colleague,
            folders: self.folders.clone(),
            cluster: Arc::clone(&self.cluster),
            blobs: Arc::clone(&self.blobs),
        })
    }

    /// Also says whether this daemon runs the task. Its visibility is the store's, since any node can change that.
    async fn find(
        &self,
        caller: &Caller,
        id: Uuid,
    ) -> Result<(watch::Receiver<Task>, bool, Visibility), Error> {
        let tasks = self.store.tasks();
        let found = match self.table().live.find(id).await {
            Some(live) => tasks
                .visibility(caller.scope(), id)
                .await?
                .map(|visibility| (live.task.subscribe(), true, visibility)),
            None => tasks.get(caller.scope(), id).await?.map(|stored| {
                let visibility = stored.visibility;
                (watch::channel(stored).1, false, visibility)
            }),
        };
        found.ok_or(Error::NotFound("task"))
    }

    async fn get_to_change(&self, caller: &Caller, id: Uuid) -> Result<TaskView, Error> {
        let mut view = self.get(caller, id).await?;
        view.inspect(|task| caller.require_control(task))?;
        Ok(view)
    }

    pub async fn set_visibility(
        &self,
        caller: &Caller,
        id: Uuid,
        visibility: Visibility,
    ) -> Result<Task, Error> {
        let task = Task { visibility, ..self.get_to_change(caller, id).await?.current() };
        self.store
            .tasks()
            .set_visibility(&task, Event::visibility_changed(caller, "task", id, &task))
            .await?;
        Ok(task)
    }

    /// Newest first.
    pub async fn list(
        &self,
        caller: &Caller,
        filter: &Filter,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<Task>, Error> {
        let mut page = Page { items: Vec::new(), next_cursor: None };
        let mut bytes = 0;
        let mut previous: Option<Uuid> = None;
        for (position, (id, size)) in
            (0..).zip(self.store.tasks().ids(caller.scope(), filter, cursor, limit + 1).await?)
        {
            if position == limit || bytes > PAGE_BYTES {
                page.next_cursor = previous.map(|id| id.to_string());
                break;
            }
            match self.find(caller, id).await {
                Ok((task, _, visibility)) => page.items.push(Task { visibility, ..task.borrow().clone() }),
                Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
            (previous, bytes) = (Some(id), bytes + size);
        }
        Ok(page)
    }

    /// Cancels the unfinished tasks that match, or just the one with `id`. Returns their ids.
    pub async fn cancel(
        self: &Arc<Self>,
        caller: &Caller,
        filter: Filter,
        id: Option<Uuid>,
    ) -> Result<Vec<Uuid>, Error> {
        if let Some(id) = id {
            self.get_to_change(caller, id).await?;
        }
        caller.require_role(Role::User)?;
        let tasks = Arc::clone(self);
        let caller = caller.clone();
        self.shutdown
            .detached(async move {
                let ids = tasks.store.tasks().request_cancel(caller.scope(), &filter, id).await?;
                tasks.table().find_all(&ids).await.iter().for_each(|live| live.cancel.cancel());
                if !ids.is_empty() {
                    tasks.cluster.announce_cancels().await?;
                }
                Ok(ids)
            })
            .await
    }

    /// Cancels a task of this daemon's without the store, which may be away.
    pub(crate) fn abort(&self, id: Uuid) {
        self.table().live.get(id).inspect(|live| live.cancel.cancel());
    }

    pub async fn delete(&self, caller: &Caller, id: Uuid) -> Result<(), Error> {
        if !self.get_to_change(caller, id).await?.inspect(|task| task.done) {
            return Err(Error::NotDone);
        }
        self.forget(&[id]).await
    }

    /// They must be done. The files go first: a row without them can be deleted again, but files without a row are lost.
    pub(crate) async fn forget(&self, ids: &[Uuid]) -> Result<(), Error> {
        self.blobs.remove_results(ids).await?;
        if self.disk.is_full().await {
            self.disk.release_reserve().await;
        }
        self.store.tasks().delete(ids).await?;
        ids.iter().for_each(|id| self.table().live.remove(*id));
        Ok(())
    }

    pub async fn receipt(&self, caller: &Caller, id: Uuid) -> Result<Envelope, Error> {
        if !self.get(caller, id).await?.inspect(|task| task.done) {
            return Err(Error::NotDone);
        }
        self.store.tasks().receipt(id).await?.ok_or(Error::NotFound("receipt"))
    }

    async fn get_to_feed(&self, caller: &Caller, id: Uuid) -> Result<TaskView, Error> {
        let mut view = self.get_to_change(caller, id).await?;
        // To a shell, input is code. So a key may feed only a task that it could have started.
        caller.require_tier(view.inspect(|task| task.isolation.tier))?;
        Ok(view)
    }

    /// Finds the node that takes the task's input. It waits for as long as the task is in a fleet's queue.
    pub async fn locate_stdin(&self, caller: &Caller, id: Uuid) -> Result<Location, Error> {
        if self.table().live.get(id).is_some() {
            return Ok(Routed::Here(()));
        }
        let mut view = self.get_to_feed(caller, id).await?;
        let located = async {
            while self.table().live.get(id).is_none() && !view.inspect(|task| task.done) {
                if let Some(node) = self.cluster.node_of_task(id).await? {
                    return Ok(Routed::Elsewhere(node));
                }
                timeout(LOOK_FOR_NODE_EVERY, view.changed()).await.unwrap_or(Ok(()))?;
            }
            Ok(Routed::Here(()))
        };
        timeout(WAIT_FOR_A_NODE, located).await.unwrap_or(Err(Error::NodeUnavailable))
    }

    /// For a task that [`Self::locate_stdin`] has found here. Returns how many bytes of input it now has.
    pub async fn write_stdin(
        &self,
        caller: &Caller,
        id: Uuid,
        offset: Option<u64>,
        body: impl Stream<Item = io::Result<Bytes>>,
        close: bool,
    ) -> Result<u64, Error> {
        let mut view = self.get_to_feed(caller, id).await?;
        let Some(live) = self.table().live.get(id) else {
            // A daemon that stops lets go of the tasks that the next one will go on with.
            return Err(if view.inspect(|task| task.done) {
                Error::StdinClosed
            } else {
                Error::ShuttingDown
            });
        };
        live.fetch_inputs(&self.blobs).await?;
        let stdin = live.stdin(&self.folders)?;
        // The task's tenant pays, and for an operator that is not the caller's.
        let mut allowance = self.quotas.allowance_of(&live.current().tenant).await?;
        let admit = |size: u64, more: u64| {
            Error::check_input_size(size + more, self.config.get().limits.input_mib)?;
            self.disk.check_last_measurement()?;
            allowance.take(more)
        };
        tokio::select! {
            biased;
            () = view.until_done() => Err(Error::StdinClosed),
            () = self.shutdown.stopping.cancelled() => Err(Error::ShuttingDown),
            size = stdin.append(offset, self.disk.measuring(body), close, admit) => match size {
                // The task's inputs are erased a moment before it is shown as done.
                Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => Err(Error::StdinClosed),
                size => size,
            },
        }
    }

    /// For a peer that has proved to be a node of the fleet. Absent if this node has no such thing.
    pub async fn answer_peer(&self, path: &str) -> Option<BoxStream<'static, io::Result<Bytes>>> {
        answer_peer(path, &**self.table(), &self.folders).await
    }

    /// Returns once no task has a driver. Queued tasks lose theirs when the daemon begins to drain.
    pub(crate) async fn until_idle(&self) {
        self.drivers.running.close();
        self.drivers.running.wait().await;
    }

    /// Ends callers' waits on the tasks that are left to the next daemon.
    pub(crate) fn let_go(&self) {
        self.table().live.clear();
    }
}
