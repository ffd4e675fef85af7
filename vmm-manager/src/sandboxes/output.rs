//! Stores a command's output as it comes, and follows it.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use embercell_protocol::link::Reader;
use embercell_runtime::guest::Fault;
use embercell_sys::error::unless_missing;
use embercell_sys::threads::blocking;
use embercell_types::record::Channel;
use embercell_types::sandbox::CommandRecord;
use embercell_types::text::decode_whole_characters;
use futures_util::Stream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::command::{CHANNELS, Command};
use super::commands::Commands;
use super::followers::Follower;
use crate::error::Error;
use crate::output_log::{Extent, OutputSource, PREVIEW_BYTES, stream_output};

pub async fn record(
    commands: &Arc<Commands>,
    command: &Command,
    channel: Channel,
    mut stream: Reader,
) -> Result<(), Fault> {
    let log = command.log_of(channel);
    let mut size = command.record.borrow().output(channel).size_bytes;
    while let Some(bytes) = command.forgotten.run_until_cancelled(stream.next()).await.flatten() {
        let length = bytes.len() as u64;
        log.write(size, bytes).await?;
        size += length;
        command.record.send_modify(|record| record.output_mut(channel).size_bytes = size);
        if commands.count(length) {
            let commands = Arc::clone(commands);
            blocking(move || commands.shorten_output()).await?;
        }
        command.followers_of(channel).until_all_reach(size.saturating_sub(commands.most_lead_bytes())).await;
    }
    Ok(())
}

#[derive(Clone)]
pub struct CommandView {
    command: Arc<Command>,
    record: watch::Receiver<CommandRecord>,
    stopping: CancellationToken,
}

impl CommandView {
    pub(super) fn new(command: Arc<Command>, stopping: CancellationToken) -> Self {
        Self { record: command.record.subscribe(), command, stopping }
    }

    /// With its previews.
    pub fn current(&self) -> CommandRecord {
        let mut record = self.record.borrow().clone();
        for channel in CHANNELS {
            let output = record.output_mut(channel);
            let most = (output.size_bytes - output.first_offset).min(PREVIEW_BYTES);
            let head = self
                .check_read(
                    channel,
                    output.first_offset,
                    self.command.log_of(channel).read_blocking(output.first_offset, most),
                )
                .unwrap_or_default();
            output.preview = decode_whole_characters(&head).0;
        }
        record
    }

    /// Looks at the record without copying it. [`Self::changed`] waits for a change after this look.
    pub fn inspect<T>(&mut self, look: impl FnOnce(&CommandRecord) -> T) -> T {
        look(&self.record.borrow_and_update())
    }

    pub async fn changed(&mut self) -> Result<(), Error> {
        self.stopping
            .run_until_cancelled(self.record.changed())
            .await
            .and_then(Result::ok)
            .ok_or(Error::ShuttingDown)
    }

    /// Also returns if the daemon stops. The caller sets the deadline.
    pub async fn until(&mut self, holds: impl Fn(&CommandRecord) -> bool) {
        while !self.inspect(|record| record.done || holds(record)) && self.changed().await.is_ok() {}
    }

    /// The command will not run far ahead of the result.
    pub fn join(&self, channel: Channel, offset: u64) -> Follower {
        self.command.followers_of(channel).join(offset)
    }

    /// Some of what it has written from `offset` on. Empty if there is nothing more yet.
    pub async fn read(&self, channel: Channel, offset: u64) -> Result<Bytes, Error> {
        let length = self.record.borrow().output(channel).size_bytes.saturating_sub(offset);
        if length == 0 {
            return Ok(Bytes::new());
        }
        self.check_read(channel, offset, self.command.log_of(channel).read(offset, length).await)
    }

    /// The bytes may have been dropped during the read, which then returns zeros.
    fn check_read(&self, channel: Channel, offset: u64, read: io::Result<Bytes>) -> Result<Bytes, Error> {
        let first_offset = self.record.borrow().output(channel).first_offset;
        if offset < first_offset {
            return Err(Error::OutputDropped { first_offset });
        }
        unless_missing(read)?.ok_or(Error::NotFound("command"))
    }

    /// The output from `offset` on, or else all that is kept: what there is now, or with `follow` all until
    /// the command is done. Also returns where it begins.
    pub fn output(
        self,
        channel: Channel,
        offset: Option<u64>,
        follow: bool,
    ) -> Result<(u64, impl Stream<Item = Result<Bytes, Error>> + use<>), Error> {
        let start = offset.unwrap_or(self.record.borrow().output(channel).first_offset);
        let follower = follow.then(|| self.join(channel, start));
        stream_output(CommandOutput { view: self, channel, follower }, offset, follow)
    }
}

struct CommandOutput {
    view: CommandView,
    channel: Channel,
    follower: Option<Follower>,
}

impl OutputSource for CommandOutput {
    fn extent(&mut self, offset: Option<u64>) -> Extent {
        if let (Some(follower), Some(offset)) = (&self.follower, offset) {
            follower.reach(offset);
        }
        let record = self.view.record.borrow_and_update();
        let output = record.output(self.channel);
        Extent { first_offset: output.first_offset, size_bytes: output.size_bytes, done: record.done }
    }

    async fn read(&self, offset: u64) -> Result<Bytes, Error> {
        self.view.read(self.channel, offset).await
    }

    async fn changed(&mut self) -> Result<(), Error> {
        self.view.changed().await
    }
}
