//! The framed records that move files. They travel on the standard streams of a helper process, which
//! runs as the workload's user and so can do nothing that the workload could not.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// To the guest. Each record is followed by exactly `size` raw bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Incoming {
    File { path: String, mode: u32, size: u64 },
    Tar { folder: String, size: u64 },
}

/// What to bring out. The host enforces the limits; they are here so the guest can skip what will not fit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub patterns: Vec<String>,
    pub max_files: u32,
    pub max_bytes: u64,
}

/// From the guest. A file is `Begin`, any number of `Chunk`, then `Complete`, or `Omitted` to drop it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outgoing {
    Begin { path: String, mode: u32 },
    Chunk(Bytes),
    Complete,
    Omitted { path: String, reason: Omission },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Omission {
    NotFound,
    NotAFile,
    Unreadable,
    InvalidName,
    TooLarge,
    TooMany,
}
