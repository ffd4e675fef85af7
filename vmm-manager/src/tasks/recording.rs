//! Stores a task's output as it comes.

use std::io;

use embercell_protocol::link::Reader;
use embercell_types::record::{Channel, Output, Task};
use embercell_types::text::decode_whole_characters;
use tokio::sync::watch;

use crate::output_log::{OutputLog, PREVIEW_BYTES};

/// Keeps the first `max_bytes` and discards the rest, so a command is never stopped for its output.
/// It goes on from what an earlier daemon stored.
pub async fn record(
    stream: &mut Reader,
    channel: Channel,
    log: OutputLog,
    max_bytes: u64,
    task: &watch::Sender<Task>,
) -> io::Result<()> {
    let mut size = task.borrow().output(channel).size_bytes;
    let mut head = if size > 0 { log.read(0, size.min(PREVIEW_BYTES)).await?.to_vec() } else { Vec::new() };
    while let Some(mut bytes) = stream.next().await {
        // That daemon had begun to discard, and what is kept must have no hole, whatever the limit is now.
        let allowed = if stream.has_skipped() { 0 } else { max_bytes.saturating_sub(size) };
        let kept = bytes.split_to(allowed.min(bytes.len() as u64) as usize);
        if !kept.is_empty() {
            log.write(size, kept.clone()).await?;
            size += kept.len() as u64;
        }
        let missing = PREVIEW_BYTES as usize - head.len();
        let preview = (missing > 0).then(|| {
            head.extend(kept.iter().take(missing));
            decode_whole_characters(&head).0
        });
        task.send_if_modified(|task| {
            let output = task.output_mut(channel);
            let before = (output.size_bytes, output.truncated);
            output.size_bytes = size;
            output.truncated |= !bytes.is_empty();
            if let Some(preview) = preview {
                output.preview = preview;
            }
            before != (output.size_bytes, output.truncated)
        });
    }
    if stream.has_skipped() {
        task.send_modify(|task| task.output_mut(channel).truncated = true);
    }
    Ok(())
}

/// What an earlier daemon stored.
pub async fn stored(log: OutputLog) -> io::Result<Output> {
    let size_bytes = log.size()?;
    let head = log.read(0, size_bytes.min(PREVIEW_BYTES)).await?;
    Ok(Output { preview: decode_whole_characters(&head).0, size_bytes, truncated: false })
}
