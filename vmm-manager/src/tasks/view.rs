//! Follows one task. Output is read from its file, so a slow reader holds nothing up and costs no memory.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use embercell_policy::Caller;
use embercell_store::Store;
use embercell_sys::error::unless_missing;
use embercell_types::record::{Artifact, Channel, Task};
use embercell_types::visibility::Visibility;
use futures_util::Stream;
use futures_util::stream::BoxStream;
use tokio::sync::watch;

use crate::cluster::{Blobs, Cluster};
use crate::error::Error;
use crate::folders::Folders;
use crate::output_log::{Extent, OutputSource, READ_BYTES, stream_output};

pub struct TaskView {
    pub(super) task: watch::Receiver<Task>,
    /// From the store. The visibility in `task` may be out of date.
    pub(super) visibility: Visibility,
    /// A viewer who sees the task only for as long as it is shared, and where to ask whether it still is.
    pub(super) colleague: Option<(Caller, Store)>,
    pub(super) folders: Folders,
    /// These two are for the files that are not on this host.
    pub(super) cluster: Arc<dyn Cluster>,
    pub(super) blobs: Arc<Blobs>,
}

impl TaskView {
    pub fn current(&self) -> Task {
        Task { visibility: self.visibility, ..self.task.borrow().clone() }
    }

    /// Looks at the task without copying it. [`Self::changed`] waits for a change after this look.
    pub fn inspect<T>(&mut self, look: impl FnOnce(&Task) -> T) -> T {
        look(&self.task.borrow_and_update())
    }

    pub async fn changed(&mut self) -> Result<(), Error> {
        self.task.changed().await.map_err(|_| Error::ShuttingDown)?;
        self.check_still_shared().await
    }

    pub async fn check_still_shared(&self) -> Result<(), Error> {
        let Some((caller, store)) = &self.colleague else { return Ok(()) };
        let id = self.task.borrow().id;
        store.tasks().visibility(caller.scope(), id).await?.map(drop).ok_or(Error::NotFound("task"))
    }

    /// Also returns if the daemon stops. The caller sets the deadline.
    pub async fn until_done(&mut self) {
        let _ = self.task.wait_for(|task| task.done).await;
    }

    /// Some of what `attempt` has written from `offset` on. Empty if there is nothing more yet.
    pub async fn read(&self, channel: Channel, attempt: u32, offset: u64) -> Result<Bytes, Error> {
        let (id, size) = {
            let task = self.task.borrow();
            if task.attempt != attempt {
                return Err(Error::Retried);
            }
            (task.id, task.output(channel).size_bytes)
        };
        let length = size.saturating_sub(offset).min(READ_BYTES);
        if length == 0 {
            return Ok(Bytes::new());
        }
        self.check_still_shared().await?;
        match unless_missing(self.folders.output_of(id, attempt, channel).read(offset, length).await)? {
            Some(bytes) => Ok(bytes),
            None => self.cluster.read_output(self.task.clone(), attempt, channel, offset).await,
        }
    }

    /// The output from `offset` on: what there is now, or with `follow` all until the task is done.
    /// With `only_attempt`, it is that attempt's output or an error.
    pub fn output(
        mut self,
        channel: Channel,
        offset: u64,
        follow: bool,
        only_attempt: Option<u32>,
    ) -> Result<impl Stream<Item = Result<Bytes, Error>> + use<>, Error> {
        let attempt = self.inspect(|task| task.attempt);
        if only_attempt.is_some_and(|wanted| wanted != attempt) {
            return Err(Error::Retried);
        }
        let source =
            TaskOutput { view: self, channel, attempt, follows_retries: follow && only_attempt.is_none() };
        Ok(stream_output(source, Some(offset), follow)?.1)
    }

    /// An absolute path may be given without its leading slash, which URLs make awkward.
    pub async fn artifact(
        &self,
        path: &str,
    ) -> Result<(Artifact, BoxStream<'static, io::Result<Bytes>>), Error> {
        let task = self.current();
        let find = |path: &str| task.artifacts.iter().enumerate().find(|(_, artifact)| artifact.path == path);
        let (index, artifact) =
            find(path).or_else(|| find(&format!("/{path}"))).ok_or(Error::NotFound("artifact"))?;
        let content = self.blobs.artifact(&task, index).await?;
        Ok((artifact.clone(), content.ok_or(Error::NotFound("artifact"))?))
    }
}

struct TaskOutput {
    view: TaskView,
    channel: Channel,
    attempt: u32,
    follows_retries: bool,
}

impl OutputSource for TaskOutput {
    fn extent(&mut self, offset: Option<u64>) -> Extent {
        let task = self.view.task.borrow_and_update();
        // A reader that has seen nothing yet can move on to a retry unharmed.
        if self.follows_retries && offset == Some(0) {
            self.attempt = task.attempt;
        }
        Extent { first_offset: 0, size_bytes: task.output(self.channel).size_bytes, done: task.done }
    }

    async fn read(&self, offset: u64) -> Result<Bytes, Error> {
        self.view.read(self.channel, self.attempt, offset).await
    }

    async fn changed(&mut self) -> Result<(), Error> {
        self.view.changed().await
    }
}
