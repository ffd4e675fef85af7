//! Stores a command's output as it comes.

use std::io::{self, Read};
use std::path::Path;

use embercell_protocol::link::Reader;
use embercell_sys::error::{Doing, unless_missing};
use embercell_sys::files::make_private_folder;
use embercell_types::record::{Channel, Output, Task};
use embercell_types::text::decode_whole_characters;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

pub const PREVIEW_BYTES: usize = 16 << 10;

/// Keeps the first `max_bytes` and discards the rest, so a command is never stopped for its output.
/// It goes on from what an earlier daemon stored.
pub async fn record(
    stream: &mut Reader,
    channel: Channel,
    folder: &Path,
    max_bytes: u64,
    task: &watch::Sender<Task>,
) -> io::Result<()> {
    let (path, mut size) = (folder.join(channel.to_string()), task.borrow().output(channel).size_bytes);
    let (mut spool, mut head) = (None, if size > 0 { head_of(&path)? } else { Vec::new() });
    while let Some(bytes) = stream.next().await {
        // That daemon had begun to discard, and what is kept must have no hole, whatever the limit is now.
        let room = if stream.has_skipped() { 0 } else { max_bytes.saturating_sub(size) };
        let (kept, discarded) = bytes.split_at(room.min(bytes.len() as u64) as usize);
        if !kept.is_empty() {
            let file = match &mut spool {
                Some(file) => file,
                None => {
                    make_private_folder(folder)?;
                    spool.insert(
                        File::options().create(true).append(true).open(&path).await.doing("store output")?,
                    )
                }
            };
            // Readers take the size that is published to mean that the bytes are in the file.
            file.write_all(kept).await.doing("store output")?;
            file.flush().await.doing("store output")?;
            size += kept.len() as u64;
        }
        let preview = (head.len() < PREVIEW_BYTES).then(|| {
            head.extend(kept.iter().take(PREVIEW_BYTES - head.len()));
            decode_whole_characters(&head).0
        });
        task.send_if_modified(|task| {
            let output = task.output_mut(channel);
            let before = (output.size_bytes, output.truncated);
            (output.size_bytes, output.truncated) = (size, output.truncated || !discarded.is_empty());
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

fn head_of(path: &Path) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    std::fs::File::open(path)?.take(PREVIEW_BYTES as u64).read_to_end(&mut head).map(|_| head)
}

/// What an earlier daemon stored.
pub fn stored(folder: &Path, channel: Channel) -> io::Result<Output> {
    let path = folder.join(channel.to_string());
    let Some(head) = unless_missing(head_of(&path)).at("read", &path)? else { return Ok(Output::default()) };
    Ok(Output {
        preview: decode_whole_characters(&head).0,
        size_bytes: path.metadata()?.len(),
        truncated: false,
    })
}
