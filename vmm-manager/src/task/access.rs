//! What a caller can do with tasks that exist. Another's task is one that does not, unless it is shared.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use embercell_policy::Caller;
use embercell_store::Filter;
use embercell_store::audit::Event;
use embercell_sys::threads::lock;
use embercell_types::record::{Page, Task};
use embercell_types::tenancy::Role;
use embercell_types::visibility::Visibility;
use futures_util::Stream;
use tokio::sync::watch;
use uuid::Uuid;

use super::live::Live;
use super::{Error, Service, TaskView};

/// A page ends early once its tasks are this large.
const PAGE_BYTES: u64 = 8 << 20;

impl Service {
    fn live(&self, id: Uuid) -> Option<Arc<Live>> {
        lock(&self.live).get(&id).cloned()
    }

    pub async fn task(&self, caller: &Caller, id: Uuid) -> Result<TaskView, Error> {
        let (found, is_live, visibility) = self.find(caller, id).await?;
        let task = match found {
            task if is_live || task.borrow().done => task,
            stored if self.fleet.is_some() => {
                let (copy, task) = watch::channel(stored.borrow().clone());
                self.follow(copy).await;
                task
            }
            _ => {
                self.until_stored_tasks_are_live().await;
                self.find(caller, id).await?.0
            }
        };
        let colleague = (!caller.controls(&*task.borrow())).then(|| (caller.clone(), self.store.clone()));
        Ok(TaskView {
            task,
            visibility,
            colleague,
            folders: self.folders.clone(),
            node: self.fleet.as_ref().and(self.own.upgrade()),
        })
    }

    /// Also says whether the task is live. Its visibility is the store's, since any node can change that.
    async fn find(
        &self,
        caller: &Caller,
        id: Uuid,
    ) -> Result<(watch::Receiver<Task>, bool, Visibility), Error> {
        let found = match self.live(id) {
            Some(live) => self
                .store
                .tasks()
                .visibility(caller.scope(), id)
                .await?
                .map(|visibility| (live.task.subscribe(), true, visibility)),
            None => self.store.tasks().get(caller.scope(), id).await?.map(|stored| {
                let visibility = stored.visibility;
                (watch::channel(stored).1, false, visibility)
            }),
        };
        found.ok_or(Error::NotFound("task"))
    }

    async fn task_to_change(&self, caller: &Caller, id: Uuid) -> Result<TaskView, Error> {
        let mut view = self.task(caller, id).await?;
        view.inspect(|task| caller.require_control(task))?;
        Ok(view)
    }

    pub async fn set_task_visibility(
        &self,
        caller: &Caller,
        id: Uuid,
        visibility: Visibility,
    ) -> Result<Task, Error> {
        let task = Task { visibility, ..self.task_to_change(caller, id).await?.current() };
        self.store
            .tasks()
            .set_visibility(&task, Event::visibility_changed(caller, "task", id, &task))
            .await?;
        Ok(task)
    }

    /// Others can find a task in the store a moment before its submitter has handed it over.
    async fn until_stored_tasks_are_live(&self) {
        drop(self.handover.lock().await);
    }

    /// Newest first.
    pub async fn list(
        &self,
        caller: &Caller,
        filter: &Filter,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<Task>, Error> {
        let (mut page, mut bytes) = (Page { items: Vec::new(), next_cursor: None }, 0);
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
            self.task_to_change(caller, id).await?;
        }
        caller.require_role(Role::User)?;
        let caller = caller.clone();
        self.detached(move |service| async move {
            let ids = service.store.tasks().request_cancel(caller.scope(), &filter, id).await?;
            service.until_stored_tasks_are_live().await;
            ids.iter().filter_map(|id| service.live(*id)).for_each(|live| live.cancel.cancel());
            if service.fleet.is_some() && !ids.is_empty() {
                service.store.notices().announce_cancels().await?;
            }
            Ok(ids)
        })
        .await
    }

    pub async fn delete(&self, caller: &Caller, id: Uuid) -> Result<(), Error> {
        if !self.task_to_change(caller, id).await?.inspect(|task| task.done) {
            return Err(Error::NotDone);
        }
        self.forget(&[id]).await
    }

    /// Returns how many bytes of input the task now has.
    pub async fn write_stdin(
        &self,
        caller: &Caller,
        id: Uuid,
        offset: Option<u64>,
        body: impl Stream<Item = io::Result<Bytes>>,
        close: bool,
    ) -> Result<u64, Error> {
        let mut view = self.task_to_change(caller, id).await?;
        let (tenant, tier) = view.inspect(|task| (task.tenant.clone(), task.isolation.tier));
        // To a shell, input is code. So a key may feed only a task that it could have started.
        caller.require_tier(tier)?;
        self.until_task_is_here(&mut view).await?;
        let Some(live) = self.live(id) else {
            // A stop lets go of tasks that the next daemon will go on with.
            return Err(if view.inspect(|task| task.done) {
                Error::StdinClosed
            } else {
                Error::ShuttingDown
            });
        };
        self.until_inputs_are_here(&live).await?;
        // The task's tenant pays, and for an operator that is not the caller's.
        let quotas = self.store.tenants().settings(&tenant).await?.unwrap_or_default().quotas;
        let mut allowance = self.allowance(&tenant, quotas.or(self.config().quotas)).await?;
        let admit = |size: u64, more: u64| {
            Error::check_input_size(size + more, self.config().limits.input_mib)
                .and_then(|()| self.disk.check())
                .and_then(|()| allowance.take(more))
        };
        tokio::select! {
            biased;
            () = view.until_done() => Err(Error::StdinClosed),
            () = self.stopping.cancelled() => Err(Error::ShuttingDown),
            size = live.stdin.append(offset, body, close, admit) => match size {
                // The task's inputs are erased a moment before it is shown as done.
                Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => Err(Error::StdinClosed),
                size => size,
            },
        }
    }
}
