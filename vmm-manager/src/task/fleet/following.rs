//! Follows a task that is in the fleet's queue or on another node, and serves this node's tasks to those who do.
//!
//! ```text
//! GET /tasks/ID                                  its record at each change, one JSON line each
//! GET /tasks/ID/ATTEMPT/CHANNEL/OFFSET/LENGTH    a piece of its output
//! ```
//!
//! Nodes of other releases ask too, so these only ever gain.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use embercell_sys::threads::lock;
use embercell_types::node::Peer;
use embercell_types::record::{Channel, Task};
use futures_util::stream::{self, BoxStream, StreamExt};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use uuid::Uuid;

use super::{Fleet, LOOK_EVERY};
use crate::peers::PeerBody;
use crate::task::view::{READ_BYTES, read_range};
use crate::task::{Error, Service};

/// Far above the largest record.
const MAX_LINE_BYTES: usize = 64 << 20;
/// Output changes a record with each piece.
const BETWEEN_RECORDS: Duration = Duration::from_millis(10);
/// After this, a caller gets the record as it is stored, which lacks the latest output.
const FIRST_RECORD: Duration = Duration::from_secs(2);

struct Follower {
    id: Uuid,
    copy: watch::Sender<Task>,
    /// It is dropped once the copy is current.
    catching_up: Option<oneshot::Sender<()>>,
}

impl Follower {
    fn publish(&mut self, task: Task) {
        self.copy.send_replace(task);
        self.catching_up = None;
    }

    /// The store has less of a running task than its node has told.
    fn publish_if_further(&self, stored: Task) {
        let stage = |task: &Task| (task.attempt, task.done, task.started_at.is_some());
        if stage(&stored) > stage(&self.copy.borrow()) {
            self.copy.send_replace(stored);
        }
    }

    async fn follow(mut self, service: &Service, fleet: &Fleet) -> Option<()> {
        while !self.copy.borrow().done {
            let mut claims = fleet.claimed.subscribe();
            let mut pause = LOOK_EVERY;
            if let Ok(found) = service.store.nodes().task_with_node(self.id).await {
                let (stored, node) = found?;
                self.publish_if_further(stored);
                if let Some(node) = node.filter(|_| !self.copy.borrow().done) {
                    // A node has a task a moment before it can tell of it.
                    pause = LOOK_EVERY / 10;
                    match node.id == service.store.node() {
                        true => self.mirror(service).await,
                        false => self.listen_to(&node, fleet).await,
                    };
                }
            }
            self.catching_up = None;
            let (id, done) = (self.id, self.copy.borrow().done);
            let claimed = async { while !done && claims.recv().await.is_ok_and(|claimed| claimed != id) {} };
            let _ = timeout(pause, claimed).await;
        }
        Some(())
    }

    async fn mirror(&mut self, service: &Service) -> Option<()> {
        let mut original = service.watch_own(self.id).await?;
        loop {
            let task = original.borrow_and_update().clone();
            self.publish(task);
            original.changed().await.ok().filter(|()| !self.copy.borrow().done)?;
        }
    }

    async fn listen_to(&mut self, node: &Peer, fleet: &Fleet) -> Option<()> {
        let (mut body, mut line) = (fleet.ask(node, format!("/tasks/{}", self.id)).await.ok()?, Vec::new());
        while let Some(frame) = body.frame().await {
            for piece in frame.ok()?.data_ref()?.split_inclusive(|byte| *byte == b'\n') {
                (line.len() < MAX_LINE_BYTES).then(|| line.extend(piece))?;
                if piece.ends_with(b"\n") {
                    self.publish(serde_json::from_slice(&std::mem::take(&mut line)).ok()?);
                }
            }
        }
        Some(())
    }
}

impl Fleet {
    async fn ask(&self, node: &Peer, path: String) -> Result<Incoming, Error> {
        let request = hyper::Request::get(path).body(PeerBody::default()).map_err(io::Error::other)?;
        let response = self.links.send(node, request).await?;
        if response.status().is_success() { Ok(response.into_body()) } else { Err(Error::NodeUnavailable) }
    }
}

impl Service {
    /// Keeps `copy` current for as long as anyone watches it. What this returns resolves once it first is.
    pub(in crate::task) fn follow(&self, copy: watch::Sender<Task>) -> impl Future<Output = ()> + use<> {
        let ((catching_up, caught_up), service) = (oneshot::channel(), self.own.upgrade());
        tokio::spawn(async move {
            let service: Arc<Self> = service?;
            let id = copy.borrow().id;
            let follower = Follower { id, copy: copy.clone(), catching_up: Some(catching_up) };
            tokio::select! {
                biased;
                () = copy.closed() => None,
                () = service.stopping.cancelled() => None,
                outcome = follower.follow(&service, service.fleet.as_ref()?) => outcome,
            }
        });
        async { drop(timeout(FIRST_RECORD, caught_up).await) }
    }

    async fn watch_own(&self, id: Uuid) -> Option<watch::Receiver<Task>> {
        let find = || lock(&self.live).get(&id).map(|live| live.task.subscribe());
        if let Some(task) = find() {
            return Some(task);
        }
        drop(self.handover.lock().await);
        find()
    }

    /// Some of what `attempt` has written from `offset` on. It waits out a restart of the task's node.
    pub(in crate::task) async fn output_from_elsewhere(
        &self,
        mut task: watch::Receiver<Task>,
        attempt: u32,
        channel: Channel,
        offset: u64,
    ) -> Result<Bytes, Error> {
        let fleet = self.fleet.as_ref().ok_or(Error::NodeUnavailable)?;
        let read = async {
            loop {
                let (id, done, range) = {
                    let task = task.borrow_and_update();
                    let (output, start) =
                        (task.output(channel), usize::try_from(offset).unwrap_or(usize::MAX));
                    match output.exact_start().get(start..).unwrap_or_default() {
                        _ if task.attempt != attempt => return Err(Error::Retried),
                        // A lost node takes its tasks' output with it.
                        _ if output.size_bytes <= offset => return Ok(Bytes::new()),
                        [] => (task.id, task.done, offset..output.size_bytes.min(offset + READ_BYTES)),
                        known => return Ok(Bytes::copy_from_slice(known)),
                    }
                };
                if done {
                    return Ok(fleet
                        .bucket
                        .range(&Fleet::result_key(id, attempt, &channel.to_string()), range)
                        .await?);
                }
                match self.ask_for_output(fleet, (id, attempt, channel), range).await {
                    Err(Error::NodeUnavailable) => {}
                    outcome => return outcome,
                }
                timeout(LOOK_EVERY / 2, task.changed())
                    .await
                    .unwrap_or(Ok(()))
                    .map_err(|_| Error::ShuttingDown)?;
            }
        };
        timeout(3 * self.config().fleet.lease(), read).await.unwrap_or(Err(Error::NodeUnavailable))
    }

    async fn ask_for_output(
        &self,
        fleet: &Fleet,
        (id, attempt, channel): (Uuid, u32, Channel),
        range: Range<u64>,
    ) -> Result<Bytes, Error> {
        let node = self
            .store
            .nodes()
            .task_with_node(id)
            .await?
            .and_then(|(_, node)| node)
            .ok_or(Error::NodeUnavailable)?;
        let length = range.end - range.start;
        let body =
            fleet.ask(&node, format!("/tasks/{id}/{attempt}/{channel}/{}/{length}", range.start)).await?;
        let bytes = Limited::new(body, length as usize).collect().await;
        Ok(bytes.map_err(|_| Error::NodeUnavailable)?.to_bytes())
    }

    /// For a peer that has proved to be a node. Absent if this node has no such thing.
    pub async fn answer_node(&self, path: &str) -> Option<BoxStream<'static, io::Result<Bytes>>> {
        match Vec::from_iter(path.split('/'))[..] {
            ["", "tasks", id] => Some(records_of(self.watch_own(id.parse().ok()?).await?)),
            ["", "tasks", id, attempt, channel, offset, length] => {
                let folder =
                    self.folders.results_of(id.parse().ok()?).join(attempt.parse::<u32>().ok()?.to_string());
                let path = folder.join(channel.parse::<Channel>().ok()?.to_string());
                let bytes = read_range(path, offset.parse().ok()?, READ_BYTES.min(length.parse().ok()?))
                    .await
                    .ok()?;
                Some(stream::iter([Ok(bytes)]).boxed())
            }
            _ => None,
        }
    }
}

fn records_of(mut task: watch::Receiver<Task>) -> BoxStream<'static, io::Result<Bytes>> {
    task.mark_changed();
    let records =
        stream::unfold((Some(task), None), async |(task, sent_at): (Option<watch::Receiver<Task>>, _)| {
            let mut task = task?;
            task.changed().await.ok()?;
            if let Some(sent_at) = sent_at {
                let _ =
                    tokio::time::timeout_at(sent_at + BETWEEN_RECORDS, task.wait_for(|task| task.done)).await;
            }
            let (line, done) = {
                let task = task.borrow_and_update();
                (serde_json::to_string(&*task), task.done)
            };
            let line = line.map(|line| Bytes::from(line + "\n")).map_err(io::Error::other);
            Some((line, ((!done).then_some(task), Some(tokio::time::Instant::now()))))
        });
    records.boxed()
}
