//! Follows one task. Output is read from its file, so a slow reader holds nothing up and costs no memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use embercell_policy::Caller;
use embercell_store::Store;
use embercell_sys::error::{Doing, unless_missing};
use embercell_sys::threads::blocking;
use embercell_types::record::{Artifact, Channel, Task};
use embercell_types::visibility::Visibility;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::watch;
use tokio_util::io::ReaderStream;

use super::fleet::Fleet;
use super::folders::Folders;
use super::{Error, Service};

pub const READ_BYTES: u64 = 256 << 10;

pub struct TaskView {
    pub(super) task: watch::Receiver<Task>,
    /// That of `task` may be out of date.
    pub(super) visibility: Visibility,
    /// A viewer who sees the task only for as long as it is shared, and where to ask whether it still is.
    pub(super) colleague: Option<(Caller, Store)>,
    pub(super) folders: Folders,
    /// In a fleet, for the files that are not on this host.
    pub(super) node: Option<Arc<Service>>,
}

pub(super) async fn read_range(path: PathBuf, offset: u64, length: u64) -> io::Result<Bytes> {
    let mut bytes = vec![0; length as usize];
    blocking(move || {
        File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset)).at("read", &path)?;
        Ok(bytes.into())
    })
    .await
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

    /// Also returns if the service stops. The caller sets the deadline.
    pub async fn until_done(&mut self) {
        let _ = self.task.wait_for(|task| task.done).await;
    }

    /// Some of what `attempt` has written from `offset` on. Empty if there is nothing more yet.
    pub async fn read(&self, channel: Channel, attempt: u32, offset: u64) -> Result<Bytes, Error> {
        let (path, size) = {
            let task = self.task.borrow();
            if task.attempt != attempt {
                return Err(Error::Retried);
            }
            (self.folders.attempt_of(&task).join(channel.to_string()), task.output(channel).size_bytes)
        };
        let length = size.saturating_sub(offset).min(READ_BYTES);
        if length == 0 {
            return Ok(Bytes::new());
        }
        self.check_still_shared().await?;
        match (read_range(path, offset, length).await, &self.node) {
            (Err(error), Some(node)) if error.kind() == io::ErrorKind::NotFound => {
                node.output_from_elsewhere(self.task.clone(), attempt, channel, offset).await
            }
            (bytes, _) => Ok(bytes?),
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
        let (attempt, size_bytes) = self.inspect(|task| (task.attempt, task.output(channel).size_bytes));
        if only_attempt.is_some_and(|wanted| wanted != attempt) {
            return Err(Error::Retried);
        }
        if offset > size_bytes {
            return Err(Error::OffsetPastEnd { size_bytes });
        }
        let end = if follow { u64::MAX } else { size_bytes };
        Ok(futures_util::stream::try_unfold(
            (self, attempt, offset),
            move |(mut view, mut attempt, offset)| async move {
                loop {
                    let (done, current_attempt) = view.inspect(|task| (task.done, task.attempt));
                    // A reader that has seen nothing yet can move on to a retry unharmed.
                    if offset == 0 && follow && only_attempt.is_none() {
                        attempt = current_attempt;
                    }
                    let mut bytes = view.read(channel, attempt, offset).await?;
                    bytes.truncate((end - offset).min(READ_BYTES) as usize);
                    match bytes.len() as u64 {
                        0 if done || !follow => return Ok(None),
                        0 => view.changed().await?,
                        length => return Ok(Some((bytes, (view, attempt, offset + length)))),
                    }
                }
            },
        ))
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
        let file = tokio::fs::File::open(self.folders.artifacts_of(&task).join(index.to_string())).await;
        let content = match (unless_missing(file)?, self.node.as_ref().and_then(|node| node.fleet.as_ref())) {
            (Some(file), _) => Some(ReaderStream::with_capacity(file, READ_BYTES as usize).boxed()),
            (None, Some(fleet)) => {
                let key = Fleet::result_key(task.id, task.attempt, &format!("artifacts/{index}"));
                unless_missing(fleet.bucket.stream(&key).await)?
            }
            (None, None) => None,
        };
        Ok((artifact.clone(), content.ok_or(Error::NotFound("artifact"))?))
    }
}
