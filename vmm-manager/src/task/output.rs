//! Stores a command's output as it comes.

use std::io::{self, Read};
use std::path::Path;

use embercell_images::error::{Doing, unless_missing};
use embercell_protocol::link::Reader;
use tokio::fs::File;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::record::{Channel, Output, Task};
use crate::util::{decode_whole_characters, make_private_folder};

const PREVIEW_BYTES: usize = 16 << 10;

/// Keeps the first `max_bytes` and discards the rest, so a command is never stopped for its output.
pub async fn record(
    stream: &mut Reader,
    channel: Channel,
    folder: &Path,
    max_bytes: u64,
    task: &watch::Sender<Task>,
) -> io::Result<()> {
    let (mut spool, mut head, mut size) = (None, Vec::new(), 0);
    while let Some(bytes) = stream.next().await {
        let (kept, discarded) = bytes.split_at((max_bytes - size).min(bytes.len() as u64) as usize);
        if !kept.is_empty() {
            let file = match &mut spool {
                Some(file) => file,
                None => {
                    make_private_folder(folder)?;
                    spool.insert(File::create(folder.join(channel.to_string())).await.doing("store output")?)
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
    Ok(())
}

/// What a daemon that died had stored. The command may have written more.
pub fn salvage(folder: &Path, channel: Channel) -> io::Result<Output> {
    let mut output = Output { truncated: true, ..Output::default() };
    if let Some(file) = unless_missing(std::fs::File::open(folder.join(channel.to_string())))? {
        let mut head = Vec::new();
        (&file).take(PREVIEW_BYTES as u64).read_to_end(&mut head)?;
        (output.preview, output.size_bytes) = (decode_whole_characters(&head).0, file.metadata()?.len());
    }
    Ok(output)
}
