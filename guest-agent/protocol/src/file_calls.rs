//! One operation on a running sandbox's files. A helper process under the user's profile carries it out.
//!
//! Paths are absolute. The helper's last record is [`FileReply::Done`] or [`FileReply::Failed`].

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::file_name::FileName;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileCall {
    Describe {
        path: String,
    },
    List {
        path: String,
        depth: u32,
    },
    /// Also makes the missing folders above it.
    MakeFolder {
        path: String,
    },
    Move {
        from: String,
        to: String,
    },
    Remove {
        path: String,
        recursive: bool,
    },
    /// Answered with the file's entry, and then its chunks.
    Read {
        path: String,
        offset: u64,
    },
    /// The content follows the call, up to the end of the input.
    Write {
        path: String,
        mode: Option<u32>,
        attributes: BTreeMap<String, String>,
    },
    /// Answered with the folder's entry, and then the chunks of a tar archive.
    Pack {
        path: String,
    },
    /// A tar archive follows the call.
    Unpack {
        path: String,
    },
    /// Answered with the folder's entry once it is watched, and then with changes.
    Watch {
        path: String,
        recursive: bool,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileReply {
    Done,
    Failed(FileProblem, String),
    Entry(Entry),
    Chunk(Bytes),
    /// `name` is relative to the folder that is watched.
    Change {
        kind: ChangeKind,
        name: FileName,
        entry: Option<Entry>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum FileProblem {
    NotFound,
    Denied,
    Exists,
    /// A folder where a file is needed, or the reverse.
    WrongKind,
    DiskFull,
    Other,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: FileName,
    /// For a link, the kind of its target.
    pub kind: EntryKind,
    pub link_target: Option<FileName>,
    pub size: u64,
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified: Duration,
    /// The extended attributes under `user.` that are text.
    pub attributes: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    File,
    Folder,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ChangeKind {
    Created,
    Written,
    Removed,
    /// Reported for the old name. The new name is reported as created.
    Renamed,
    AttributesChanged,
}
