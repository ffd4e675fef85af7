//! What callers ask of long-lived sandboxes. `null` means the same as an absent field.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::request::{CommandLine, EgressRequest, FileRequest, Object, ResourceRequest, Tier};
use crate::spelled_as_in_json;
use crate::visibility::Visibility;

// No `Debug`: the values in `env` must never reach a log.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxRequest {
    pub image: Option<String>,
    /// The id or name of a snapshot, in place of an image.
    pub snapshot: Option<String>,
    /// Boots the snapshot's disk, and does without its memory.
    pub from_disk: Option<bool>,
    pub tier: Option<Tier>,
    pub user: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub workdir: Option<String>,
    pub files: Option<Vec<Object<FileRequest>>>,
    /// It starts with the sandbox, as the command `main`, with its input open and no timeout.
    pub command: Option<CommandLine>,
    /// Makes the image's own command the main one.
    pub start_image_command: Option<bool>,
    pub resources: Option<Object<ResourceRequest>>,
    pub egress: Option<Object<EgressRequest>>,
    pub secrets: Option<BTreeMap<String, String>>,
    pub labels: Option<BTreeMap<String, String>>,
    pub ttl_seconds: Option<u32>,
    pub on_expiry: Option<OnExpiry>,
    /// Pauses it once nobody has used it for this long.
    pub idle_seconds: Option<u32>,
    /// A call to it while it is paused resumes it. The default is true with `idle_seconds`.
    pub auto_resume: Option<bool>,
    /// How long it is kept while it is paused. The default is for ever.
    pub paused_ttl_seconds: Option<u32>,
    pub visibility: Option<Visibility>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnExpiry {
    #[default]
    Stop,
    Pause,
    /// Keeps the disk, and not the memory.
    PauseDisk,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommandRequest {
    pub command: Option<CommandLine>,
    pub user: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub workdir: Option<String>,
    pub stdin: Option<String>,
    pub stdin_base64: Option<String>,
    pub stdin_open: Option<bool>,
    /// Runs it on a terminal of this size. Its input is then open, and all its output is `stdout`.
    pub terminal: Option<Object<TerminalSize>>,
    /// 0 means none.
    pub timeout_seconds: Option<f64>,
    /// It has no timeout unless one is given, the answer does not wait for it, and it lets the sandbox idle.
    pub background: Option<bool>,
    pub labels: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// A text message on a terminal's WebSocket.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TerminalRequest {
    Resize(TerminalSize),
    CloseStdin(bool),
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    /// A name such as `SIGTERM` or `TERM`.
    pub signal: String,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExtendRequest {
    /// From now. The default is what it was last given.
    pub ttl_seconds: Option<u32>,
    /// 0 keeps it for ever.
    pub paused_ttl_seconds: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PauseRequest {
    /// With false, only the disk is kept, and a resume boots it.
    pub memory: Option<bool>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeRequest {
    /// Boots its disk, and does without its memory.
    pub from_disk: Option<bool>,
    pub ttl_seconds: Option<u32>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForkRequest {
    pub count: Option<u32>,
    pub ttl_seconds: Option<u32>,
    /// In place of the parent's.
    pub labels: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    pub name: Option<String>,
    /// Deletes a snapshot that has the name already.
    pub replace: Option<bool>,
    /// With false, only the disk is kept.
    pub memory: Option<bool>,
    pub visibility: Option<Visibility>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PortRequest {
    pub port: u16,
    /// The default is as long as the sandbox and the caller's key last.
    pub ttl_seconds: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveRequest {
    pub from: String,
    pub to: String,
    pub user: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FolderRequest {
    pub path: String,
    pub user: Option<String>,
}

spelled_as_in_json!(OnExpiry);
