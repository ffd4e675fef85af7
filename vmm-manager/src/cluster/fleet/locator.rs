//! Finds the node that has a thing, and reads a task's output from there or from the bucket.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use embercell_sys::threads::lock;
use embercell_types::record::{Channel, Task};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Limited};
use tokio::sync::watch;
use tokio::time::timeout;
use uuid::Uuid;

use super::following::Follower;
use super::membership::LOOK_EVERY;
use super::state::Fleet;
use crate::cluster::blobs::result_key;
use crate::cluster::interface::{Location, Locator, OwnTasks, Routed};
use crate::cluster::peers::{PeerListener, RemoteNode};
use crate::error::Error;
use crate::output_log::READ_BYTES;

/// After this long, a caller gets the record as it is stored, which lacks the latest output.
const FIRST_RECORD: Duration = Duration::from_secs(2);

#[async_trait]
impl Locator for Fleet {
    async fn locate(&self, id: Uuid) -> Result<Location, Error> {
        match self.store.nodes().node_of(id).await? {
            Some((Some(peer), _)) => Ok(Routed::Elsewhere(self.node.remote(peer))),
            Some((None, false)) => Err(Error::NodeUnavailable),
            _ => Ok(Routed::Here(())),
        }
    }

    async fn node_of_task(&self, id: Uuid) -> Result<Option<RemoteNode>, Error> {
        let (_, peer) = self.store.nodes().task_with_node(id).await?.ok_or(Error::NotFound("task"))?;
        Ok(peer.filter(|peer| peer.id != self.store.node()).map(|peer| self.node.remote(peer)))
    }

    fn follow(self: Arc<Self>, copy: watch::Sender<Task>, own: Arc<dyn OwnTasks>) -> BoxFuture<'static, ()> {
        let (follower, caught_up) = Follower::new(copy.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = copy.closed() => {}
                () = self.shutdown.stopping.cancelled() => {}
                _ = follower.follow(&self, &*own) => {}
            }
        });
        timeout(FIRST_RECORD, caught_up).map(drop).boxed()
    }

    /// It waits out a restart of the task's node.
    async fn read_output(
        &self,
        mut task: watch::Receiver<Task>,
        attempt: u32,
        channel: Channel,
        offset: u64,
    ) -> Result<Bytes, Error> {
        let read = async {
            loop {
                let (id, done, range) = {
                    let task = task.borrow_and_update();
                    let output = task.output(channel);
                    match output
                        .exact_start()
                        .get(usize::try_from(offset).unwrap_or(usize::MAX)..)
                        .unwrap_or_default()
                    {
                        _ if task.attempt != attempt => return Err(Error::Retried),
                        // A lost node takes its tasks' output with it.
                        _ if output.size_bytes <= offset => return Ok(Bytes::new()),
                        [] => (task.id, task.done, offset..output.size_bytes.min(offset + READ_BYTES)),
                        known => return Ok(Bytes::copy_from_slice(known)),
                    }
                };
                if let Some(bucket) = self.blobs.bucket.as_ref().filter(|_| done) {
                    return Ok(bucket.range(&result_key(id, attempt, &channel.to_string()), range).await?);
                }
                match ask_for_output(self, id, attempt, channel, range).await {
                    Err(Error::NodeUnavailable) => {}
                    outcome => return outcome,
                }
                timeout(LOOK_EVERY / 2, task.changed())
                    .await
                    .unwrap_or(Ok(()))
                    .map_err(|_| Error::ShuttingDown)?;
            }
        };
        timeout(3 * self.config.get().fleet.lease(), read).await.unwrap_or(Err(Error::NodeUnavailable))
    }

    fn take_listener(&self) -> Option<PeerListener> {
        let socket = lock(&self.node.listener).take()?;
        Some(PeerListener::new(socket, Arc::clone(&self.node.links), self.store.clone()))
    }
}

async fn ask_for_output(
    fleet: &Fleet,
    id: Uuid,
    attempt: u32,
    channel: Channel,
    range: Range<u64>,
) -> Result<Bytes, Error> {
    let peer = fleet.store.nodes().task_with_node(id).await?.and_then(|(_, peer)| peer);
    let node = fleet.node.remote(peer.ok_or(Error::NodeUnavailable)?);
    let length = range.end - range.start;
    let body = node.get(format!("/tasks/{id}/{attempt}/{channel}/{}/{length}", range.start)).await?;
    let bytes = Limited::new(body, length as usize).collect().await;
    Ok(bytes.map_err(|_| Error::NodeUnavailable)?.to_bytes())
}
