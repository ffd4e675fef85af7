//! Keeps a copy of the record of a task that is in the fleet's queue or on another node.

use embercell_types::record::Task;
use http_body_util::BodyExt;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use uuid::Uuid;

use super::membership::LOOK_EVERY;
use super::state::Fleet;
use crate::cluster::interface::OwnTasks;
use crate::cluster::peers::RemoteNode;

/// Far above the largest record.
const MAX_LINE_BYTES: usize = 64 << 20;

pub struct Follower {
    id: Uuid,
    copy: watch::Sender<Task>,
    /// It is dropped once the copy is current.
    catching_up: Option<oneshot::Sender<()>>,
}

impl Follower {
    /// The receiver resolves once the copy is first current.
    pub fn new(copy: watch::Sender<Task>) -> (Self, oneshot::Receiver<()>) {
        let (catching_up, caught_up) = oneshot::channel();
        let id = copy.borrow().id;
        (Self { id, copy, catching_up: Some(catching_up) }, caught_up)
    }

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

    /// Returns once the task is done or deleted.
    pub async fn follow(mut self, fleet: &Fleet, own: &dyn OwnTasks) -> Option<()> {
        while !self.copy.borrow().done {
            let mut claims = fleet.notices.claimed.subscribe();
            let mut pause = LOOK_EVERY;
            if let Ok(found) = fleet.store.nodes().task_with_node(self.id).await {
                let (stored, peer) = found?;
                self.publish_if_further(stored);
                if let Some(peer) = peer.filter(|_| !self.copy.borrow().done) {
                    // A node has a task a moment before it can tell of it.
                    pause = LOOK_EVERY / 10;
                    match peer.id == fleet.store.node() {
                        true => self.mirror(own).await,
                        false => self.listen_to(&fleet.node.remote(peer)).await,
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

    async fn mirror(&mut self, own: &dyn OwnTasks) -> Option<()> {
        let mut original = own.watch(self.id).await?;
        loop {
            let task = original.borrow_and_update().clone();
            self.publish(task);
            original.changed().await.ok().filter(|()| !self.copy.borrow().done)?;
        }
    }

    async fn listen_to(&mut self, node: &RemoteNode) -> Option<()> {
        let mut body = node.get(format!("/tasks/{}", self.id)).await.ok()?;
        let mut line = Vec::new();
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
