//! Serves this node's tasks to the nodes that follow them.
//!
//! ```text
//! GET /tasks/ID                                  its record at each change, one JSON line each
//! GET /tasks/ID/ATTEMPT/CHANNEL/OFFSET/LENGTH    a piece of its output
//! ```
//!
//! Nodes of other releases ask too, so only add to these.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use embercell_types::record::Task;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::sync::watch;

use crate::cluster::interface::OwnTasks;
use crate::folders::Folders;

/// The least time between two lines. Each piece of output changes a record.
const BETWEEN_RECORDS: Duration = Duration::from_millis(10);

/// For a peer that has proved to be a node. Absent if this node has no such thing.
pub async fn answer_peer(
    path: &str,
    own: &dyn OwnTasks,
    folders: &Folders,
) -> Option<BoxStream<'static, io::Result<Bytes>>> {
    match Vec::from_iter(path.split('/'))[..] {
        ["", "tasks", id] => Some(records_of(own.watch(id.parse().ok()?).await?)),
        ["", "tasks", id, attempt, channel, offset, length] => {
            let log = folders.output_of(id.parse().ok()?, attempt.parse().ok()?, channel.parse().ok()?);
            let bytes = log.read(offset.parse().ok()?, length.parse().ok()?).await.ok()?;
            Some(stream::iter([Ok(bytes)]).boxed())
        }
        _ => None,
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
