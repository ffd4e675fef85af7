//! Stores a command's output as it comes, and follows it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use embercell_protocol::link::Reader;
use embercell_runtime::guest::Fault;
use embercell_sys::error::Doing;
use embercell_sys::threads::blocking;
use embercell_types::record::Channel;
use embercell_types::sandbox::CommandRecord;
use embercell_types::text::decode_whole_characters;
use futures_util::Stream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::command::{CHANNELS, Command};
use super::followers::Follower;
use super::handle::SandboxHandle;
use crate::task::Error;
use crate::task::output::PREVIEW_BYTES;
use crate::task::view::READ_BYTES;

/// A byte's place in the file is its offset in the output, so writing one twice does no harm.
pub async fn record(
    handle: &Arc<SandboxHandle>,
    command: &Command,
    channel: Channel,
    mut stream: Reader,
) -> Result<(), Fault> {
    let mut size = command.record.borrow().output(channel).size_bytes;
    while let Some(bytes) = command.forgotten.run_until_cancelled(stream.next()).await.flatten() {
        let (path, length) = (command.path_of(channel), bytes.len() as u64);
        let store = move || {
            File::options().write(true).create(true).truncate(false).open(path)?.write_all_at(&bytes, size)
        };
        blocking(store).await.doing("store output")?;
        size += length;
        command.record.send_modify(|record| record.output_mut(channel).size_bytes = size);
        if handle.commands.count(length) {
            let handle = Arc::clone(handle);
            blocking(move || handle.commands.make_room()).await?;
        }
        command
            .followers_of(channel)
            .until_all_reach(size.saturating_sub(handle.commands.most_lead_bytes()))
            .await;
    }
    Ok(())
}

#[derive(Clone)]
pub struct CommandView {
    command: Arc<Command>,
    record: watch::Receiver<CommandRecord>,
    stopping: CancellationToken,
}

impl Command {
    /// At most `most` bytes from `offset` on. Empty if there is nothing more yet.
    fn read(&self, channel: Channel, offset: u64, most: u64) -> Result<Bytes, Error> {
        let size = self.record.borrow().output(channel).size_bytes;
        let (mut bytes, path) =
            (vec![0; size.saturating_sub(offset).min(most) as usize], self.path_of(channel));
        let read = match bytes.is_empty() {
            true => Ok(()),
            false => File::open(&path).and_then(|file| file.read_exact_at(&mut bytes, offset)),
        };
        // Afterwards, because it may have been dropped during the read.
        let first_offset = self.record.borrow().output(channel).first_offset;
        match read {
            _ if offset < first_offset => Err(Error::OutputDropped { first_offset }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::NotFound("command")),
            read => Ok(read.at("read", &path).map(|()| bytes.into())?),
        }
    }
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
            let most = (output.size_bytes - output.first_offset).min(PREVIEW_BYTES as u64);
            let head = self.command.read(channel, output.first_offset, most).unwrap_or_default();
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

    /// Also returns if the service stops. The caller sets the deadline.
    pub async fn until(&mut self, holds: impl Fn(&CommandRecord) -> bool) {
        while !self.inspect(|record| record.done || holds(record)) && self.changed().await.is_ok() {}
    }

    /// The command will not run far ahead of the result.
    pub fn join(&self, channel: Channel, offset: u64) -> Follower {
        self.command.followers_of(channel).join(offset)
    }

    /// Some of what it has written from `offset` on. Empty if there is nothing more yet.
    pub async fn read(&self, channel: Channel, offset: u64) -> Result<Bytes, Error> {
        if offset >= self.record.borrow().output(channel).size_bytes {
            return Ok(Bytes::new());
        }
        let command = Arc::clone(&self.command);
        blocking(move || Ok(command.read(channel, offset, READ_BYTES))).await?
    }

    /// The output from `offset` on, or else all that is kept: what there is now, or with `follow` all until
    /// the command is done. Also returns where it begins.
    pub fn output(
        mut self,
        channel: Channel,
        offset: Option<u64>,
        follow: bool,
    ) -> Result<(u64, impl Stream<Item = Result<Bytes, Error>> + use<>), Error> {
        let (first_offset, size_bytes) =
            self.inspect(|record| (record.output(channel).first_offset, record.output(channel).size_bytes));
        let offset = offset.unwrap_or(first_offset);
        if offset > size_bytes {
            return Err(Error::OffsetPastEnd { size_bytes });
        }
        if offset < first_offset {
            return Err(Error::OutputDropped { first_offset });
        }
        let end = if follow { u64::MAX } else { size_bytes };
        let follower = follow.then(|| self.join(channel, offset));
        let next = move |(mut view, offset, mut end, follower): (Self, u64, u64, Option<Follower>)| async move {
            follower.iter().for_each(|follower| follower.reach(offset));
            loop {
                let (done, size_bytes) =
                    view.inspect(|record| (record.done, record.output(channel).size_bytes));
                // What it left running may write for ever.
                end = if done { end.min(size_bytes) } else { end };
                let mut bytes = view.read(channel, offset).await?;
                bytes.truncate((end - offset).min(READ_BYTES) as usize);
                match bytes.len() as u64 {
                    0 if done || !follow => return Ok(None),
                    0 => view.changed().await?,
                    length => return Ok(Some((bytes, (view, offset + length, end, follower)))),
                }
            }
        };
        Ok((offset, futures_util::stream::try_unfold((self, offset, end, follower), next)))
    }
}
