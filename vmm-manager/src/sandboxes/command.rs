//! One command of a long-lived sandbox: its record, its files and its input.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use bytes::Bytes;
use embercell_protocol::frame::CHUNK_BYTES;
use embercell_protocol::link::Reader;
use embercell_protocol::message::ProcessId;
use embercell_runtime::guest::{Answered, Process};
use embercell_store::Idempotency;
use embercell_sys::files::{read_json, write_json};
use embercell_sys::threads::lock;
use embercell_types::record::Channel;
use embercell_types::sandbox::CommandRecord;
use embercell_types::time::now;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::followers::Followers;
use crate::error::Error;
use crate::instance::{Ending, Verdict};
use crate::output_log::OutputLog;

pub const CHANNELS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

pub struct Command {
    pub record: watch::Sender<CommandRecord>,
    pub process: ProcessId,
    pub idempotency: Option<Idempotency>,
    pub stdin_feed: tokio::sync::Mutex<StdinFeed>,
    /// Cancelled when it is dropped in favour of newer commands. Its files are then removed.
    pub forgotten: CancellationToken,
    followers: [Followers; 2],
    /// Its files' path, less the extension.
    stem: PathBuf,
    saving: Mutex<()>,
}

/// Its file. A later release may read it, so only add fields.
#[derive(Serialize, Deserialize)]
struct StoredCommand {
    record: CommandRecord,
    process: ProcessId,
    idempotency: Option<Idempotency>,
}

impl Command {
    pub fn new(
        folder: &Path,
        record: CommandRecord,
        process: ProcessId,
        idempotency: Option<Idempotency>,
    ) -> Self {
        Self {
            stem: folder.join(record.id.to_string()),
            record: watch::Sender::new(record),
            process,
            idempotency,
            stdin_feed: Default::default(),
            forgotten: CancellationToken::new(),
            followers: Default::default(),
            saving: Mutex::default(),
        }
    }

    pub fn load(folder: &Path, file: &Path) -> io::Result<Self> {
        let StoredCommand { record, process, idempotency } = read_json(file)?;
        let command = Self::new(folder, record, process, idempotency);
        // The record is not written for each piece of output, so the files know better.
        for channel in CHANNELS {
            let size = command.log_of(channel).size().unwrap_or(0);
            command.record.send_modify(|record| {
                let output = record.output_mut(channel);
                output.size_bytes = size.max(output.first_offset);
            });
        }
        Ok(command)
    }

    pub fn followers_of(&self, channel: Channel) -> &Followers {
        &self.followers[usize::from(channel == Channel::Stderr)]
    }

    pub fn log_of(&self, channel: Channel) -> OutputLog {
        OutputLog(self.stem.with_extension(channel.to_string()))
    }

    /// The input that came with its request, until the guest has it.
    pub fn input_file(&self) -> PathBuf {
        self.stem.with_extension("stdin")
    }

    /// Blocks.
    pub fn remove_files(&self) {
        let others = [self.stem.with_extension("json"), self.input_file()];
        others
            .into_iter()
            .chain(CHANNELS.map(|channel| self.log_of(channel).0))
            .for_each(|file| _ = fs::remove_file(file));
    }

    /// Whether the guest may still have anything to tell of it.
    pub fn is_active(&self) -> bool {
        let record = self.record.borrow();
        !record.done || record.output_open
    }

    /// Blocks.
    pub fn save(&self) -> io::Result<()> {
        let _alone = lock(&self.saving);
        let record = self.record.borrow().clone();
        let idempotency = self.idempotency.clone();
        write_json(
            &self.stem.with_extension("json"),
            &StoredCommand { record, process: self.process, idempotency },
        )
    }

    pub fn held_bytes(&self, channel: Channel) -> u64 {
        let record = self.record.borrow();
        record.output(channel).size_bytes - record.output(channel).first_offset
    }

    /// Publishes how it ended, and returns whether [`Self::save_ending`] is due. Only the first ending counts.
    pub fn end(&self, ending: Ending, output_open: bool) -> bool {
        self.record.send_if_modified(|record| {
            if std::mem::replace(&mut record.done, true) {
                return !output_open && std::mem::take(&mut record.output_open);
            }
            (record.ended_at, record.output_open) = (Some(now()), output_open);
            Verdict {
                state: record.state,
                exit_code: record.exit_code,
                signal: record.signal,
                error: record.error,
            } = ending.into();
            true
        })
    }

    /// Blocks.
    pub fn save_ending(&self) {
        if let Err(error) = self.save() {
            tracing::warn!(%error, "cannot store how a command ended");
        }
    }
}

/// Of the input that follows a command's start, the host keeps only how far it has come.
#[derive(Default)]
pub struct StdinFeed {
    size: Option<u64>,
    /// A piece whose writer has gone. The guest may still take it, so the next one must come after it.
    pending: Option<BoxFuture<'static, Answered<u64>>>,
}

impl StdinFeed {
    async fn feed(
        &mut self,
        process_handle: &Process,
        offset: u64,
        bytes: Bytes,
        close: bool,
    ) -> Result<u64, Error> {
        self.size = None;
        let answered = self.pending.insert(process_handle.feed(offset, bytes, close).boxed()).await;
        self.pending = None;
        Ok(*self.size.insert(answered?.map_err(|_| Error::StdinClosed)?))
    }

    pub async fn size(&mut self, process_handle: &Process) -> Result<u64, Error> {
        if let Some(pending) = &mut self.pending {
            let _ = pending.await;
        }
        match self.size {
            Some(size) => Ok(size),
            None => self.feed(process_handle, 0, Bytes::new(), false).await,
        }
    }

    /// The guest skips what it has had before. Returns the offset that follows `bytes`.
    pub async fn write(
        &mut self,
        process_handle: &Process,
        mut offset: u64,
        mut bytes: Bytes,
    ) -> Result<u64, Error> {
        while !bytes.is_empty() {
            let piece = bytes.split_to(bytes.len().min(4 * CHUNK_BYTES));
            let next = offset.saturating_add(piece.len() as u64);
            self.feed(process_handle, std::mem::replace(&mut offset, next), piece, false).await?;
        }
        Ok(offset)
    }

    pub async fn close(&mut self, process_handle: &Process) -> Result<u64, Error> {
        self.feed(process_handle, 0, Bytes::new(), true).await
    }
}

/// A command, with its process on the current connection to the agent.
pub struct Attached {
    pub command: Arc<Command>,
    pub process_handle: Process,
    pub outputs: [Reader; 2],
}
