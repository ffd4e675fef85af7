//! A running sandbox's files, as one of its users sees them. The host never touches the guest's disk.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use embercell_policy::{Refusal, absolute_path};
use embercell_protocol::file_calls::{ChangeKind, Entry, EntryKind, FileCall, FileReply};
use embercell_protocol::file_name::FileName;
use embercell_protocol::message::Profile;
use embercell_runtime::guest::{Fault, FileHelper, process_profile_of};
use embercell_types::sandbox::{FileChange, FileChangeKind, FileEntry, FileKind};
use embercell_types::text::printable;
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::handle::{MAX_FILE_CALLS, MAX_WATCHES};
use super::session::Session;
use crate::error::Error;

const MAX_LIST_BYTES: usize = 16 << 20;
/// What an entry takes beside its texts.
const ENTRY_BYTES: usize = 200;
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;
/// Calls beyond the limit wait, so that a program can write a hundred files at once.
const WAIT_FOR_A_PERMIT: Duration = Duration::from_secs(60);

pub struct Files {
    session: Session,
    profile: Profile,
    /// What relative paths begin at.
    base: String,
}

/// One call. Dropping it ends the helper.
struct Call {
    session: Session,
    helper: FileHelper,
    path: String,
    _permit: OwnedSemaphorePermit,
}

pub struct Watch(Call);

fn entry(found: Entry) -> FileEntry {
    let Entry { path, kind, link_target, size, mode, owner, group, modified, attributes } = found;
    let kind = match kind {
        EntryKind::File => FileKind::File,
        EntryKind::Folder => FileKind::Folder,
        EntryKind::Other => FileKind::Other,
    };
    let (mode, modified_at) =
        (format!("{:04o}", mode & 0o7777), Timestamp::UNIX_EPOCH.checked_add(modified).unwrap_or_default());
    FileEntry {
        path: path.to_string(),
        path_base64: exact_bytes(&path),
        kind,
        link_target: link_target.as_ref().map(FileName::to_string),
        link_target_base64: link_target.as_ref().and_then(exact_bytes),
        size_bytes: size,
        mode,
        owner,
        group,
        modified_at,
        attributes,
    }
}

/// For a name that JSON cannot carry as text.
fn exact_bytes(name: &FileName) -> Option<String> {
    (!name.is_text()).then(|| BASE64_STANDARD.encode(&name.0))
}

fn unexpected_reply() -> Error {
    Fault::Agent("its helper for files gave the wrong kind of answer".into()).into()
}

impl Call {
    fn checked(&self, reply: Result<FileReply, impl Into<Error>>) -> Result<FileReply, Error> {
        match reply.map_err(|error| self.session.explain(error))? {
            FileReply::Failed(problem, why) => {
                Err(Error::File(problem, format!("{}: {}", printable(&self.path, 500), printable(&why, 500))))
            }
            reply => Ok(reply),
        }
    }

    async fn next(&mut self) -> Result<FileReply, Error> {
        let reply = self.helper.next().await;
        self.checked(reply)
    }

    async fn entry(&mut self) -> Result<FileEntry, Error> {
        if let FileReply::Entry(found) = self.next().await? {
            Ok(entry(found))
        } else {
            Err(unexpected_reply())
        }
    }

    async fn send(mut self, content: impl Stream<Item = io::Result<Bytes>>) -> Result<FileEntry, Error> {
        let disk = &self.session.disk;
        let mut size = 0;
        let content = disk.measuring(content).map(|bytes| {
            let bytes = bytes.map_err(Error::BodyBroken)?;
            size += bytes.len() as u64;
            disk.check_space_for_guest(size).map(|()| bytes)
        });
        let reply = self.helper.send(content).await;
        if let FileReply::Entry(found) = self.checked(reply)? {
            Ok(entry(found))
        } else {
            Err(unexpected_reply())
        }
    }

    /// The stream fails, and does not merely end, if it is cut short.
    async fn receive(
        mut self,
    ) -> Result<(FileEntry, impl Stream<Item = Result<Bytes, Error>> + use<>), Error> {
        let next = |mut call: Self| async move {
            match call.next().await? {
                FileReply::Chunk(bytes) if !bytes.is_empty() => Ok(Some((bytes, call))),
                FileReply::Done => Ok(None),
                _ => Err(unexpected_reply()),
            }
        };
        Ok((self.entry().await?, futures_util::stream::try_unfold(self, next)))
    }
}

impl Watch {
    /// Safe to cancel. It ends when the folder does.
    pub async fn next(&mut self) -> Result<Option<FileChange>, Error> {
        let reply = self.0.helper.next_whenever().await;
        let (kind, name, found) = match self.0.checked(reply)? {
            FileReply::Change { kind, name, entry } => (kind, name, entry),
            FileReply::Done => return Ok(None),
            _ => return Err(unexpected_reply()),
        };
        let kind = match kind {
            ChangeKind::Created => FileChangeKind::Created,
            ChangeKind::Written => FileChangeKind::Written,
            ChangeKind::Removed => FileChangeKind::Removed,
            ChangeKind::Renamed => FileChangeKind::Renamed,
            ChangeKind::AttributesChanged => FileChangeKind::AttributesChanged,
        };
        Ok(Some(FileChange {
            kind,
            name: name.to_string(),
            name_base64: exact_bytes(&name),
            entry: found.map(entry),
        }))
    }
}

impl Session {
    /// Relative paths begin at the sandbox's working folder.
    pub fn files(&self, user: Option<&str>) -> Result<Files, Error> {
        let plan = &self.handle.spec().plan;
        let profile = process_profile_of(&plan.profile, self.account(user)?);
        Ok(Files { session: self.clone(), profile, base: plan.job.workdir.clone() })
    }
}

impl Files {
    fn absolute(&self, field: &str, path: &str) -> Result<String, Error> {
        Ok(absolute_path(field, path, &self.base)?)
    }

    async fn call(&self, path: &str, make: impl FnOnce(String) -> FileCall) -> Result<Call, Error> {
        let path = self.absolute("path", path)?;
        let running = &self.session.running;
        let call = make(path.clone());
        let (permits, patience, what, most): (&Arc<Semaphore>, _, _, _) = match call {
            FileCall::Watch { .. } => (&running.watches, Duration::ZERO, "watches", MAX_WATCHES),
            _ => (&running.file_calls, WAIT_FOR_A_PERMIT, "calls on files", MAX_FILE_CALLS),
        };
        let permit = tokio::time::timeout(patience, Arc::clone(permits).acquire_owned()).await;
        let permit = permit.ok().and_then(Result::ok).ok_or(Error::TooMany { what, most })?;
        let helper = FileHelper::start(&running.client, self.profile.clone(), &call).await;
        Ok(Call {
            helper: helper.map_err(|fault| self.session.explain(fault))?,
            session: self.session.clone(),
            path,
            _permit: permit,
        })
    }

    pub async fn describe(&self, path: &str) -> Result<FileEntry, Error> {
        self.call(path, |path| FileCall::Describe { path }).await?.entry().await
    }

    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<FileEntry>, Error> {
        let mut call = self.call(path, |path| FileCall::List { path, depth }).await?;
        let mut entries = Vec::new();
        let mut bytes = 0;
        loop {
            let found = match call.next().await? {
                FileReply::Entry(found) => entry(found),
                FileReply::Done => return Ok(entries),
                _ => return Err(unexpected_reply()),
            };
            let texts = [&found.path, &found.owner, &found.group].into_iter().chain(
                [&found.link_target, &found.path_base64, &found.link_target_base64].into_iter().flatten(),
            );
            let attributes =
                found.attributes.iter().map(|(name, value)| name.len() + value.len() + ENTRY_BYTES);
            bytes += ENTRY_BYTES + texts.map(String::len).chain(attributes).sum::<usize>();
            if bytes > MAX_LIST_BYTES {
                return Err(Refusal::invalid(
                    "path",
                    "has too many entries for one list; lower `depth`, or run `find`",
                )
                .into());
            }
            entries.push(found);
        }
    }

    /// With the folders above it. It fails if the folder is there already.
    pub async fn make_folder(&self, path: &str) -> Result<FileEntry, Error> {
        self.call(path, |path| FileCall::MakeFolder { path }).await?.entry().await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<FileEntry, Error> {
        let (from, to) = (self.absolute("from", from)?, self.absolute("to", to)?);
        self.call(&from, |from| FileCall::Move { from, to }).await?.entry().await
    }

    pub async fn remove(&self, path: &str, recursive: bool) -> Result<(), Error> {
        let reply = self.call(path, |path| FileCall::Remove { path, recursive }).await?.next().await?;
        if reply == FileReply::Done { Ok(()) } else { Err(unexpected_reply()) }
    }

    pub async fn read(
        &self,
        path: &str,
        offset: u64,
    ) -> Result<(FileEntry, impl Stream<Item = Result<Bytes, Error>> + use<>), Error> {
        self.call(path, |path| FileCall::Read { path, offset }).await?.receive().await
    }

    /// It makes the folders above the file. `attributes` replace those that it has under `user.`.
    pub async fn write(
        &self,
        path: &str,
        mode: Option<u32>,
        attributes: BTreeMap<String, String>,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<FileEntry, Error> {
        if attributes.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
            > MAX_ATTRIBUTE_BYTES
        {
            return Err(Refusal::invalid("metadata", "is larger than 64 KiB").into());
        }
        self.call(path, |path| FileCall::Write { path, mode, attributes }).await?.send(content).await
    }

    /// A folder's content as a tar archive, which is as hostile as the guest.
    pub async fn pack(&self, path: &str) -> Result<impl Stream<Item = Result<Bytes, Error>> + use<>, Error> {
        Ok(self.call(path, |path| FileCall::Pack { path }).await?.receive().await?.1)
    }

    pub async fn unpack(
        &self,
        path: &str,
        archive: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<FileEntry, Error> {
        self.call(path, |path| FileCall::Unpack { path }).await?.send(archive).await
    }

    /// No change after its return is missed.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<Watch, Error> {
        let mut call = self.call(path, |path| FileCall::Watch { path, recursive }).await?;
        call.entry().await.map(|_| Watch(call))
    }
}
