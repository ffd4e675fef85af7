//! A task as callers see it. The store keeps this same JSON, so a new field needs a default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::egress::ledger::Ledger;
use crate::egress::rules::RequestedEgress;
use crate::oci::Progress;
use crate::request::Tier;
use crate::spelled_as_in_json;
use crate::time::DateTime;
use crate::visibility::{Visibility, owned_by_fields};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Task {
    pub id: Uuid,
    pub tenant: String,
    pub owner: String,
    #[serde(default)]
    pub visibility: Visibility,
    pub state: State,
    pub done: bool,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub attempt: u32,
    pub error: Option<TaskError>,
    /// In a fleet, the node that has it or last had it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<Uuid>,
    pub command: Vec<String>,
    pub image: String,
    /// While it is queued for its image.
    pub importing: Option<Progress>,
    pub labels: BTreeMap<String, String>,
    pub timeout_seconds: serde_json::Number,
    pub resources: Size,
    #[schemars(with = "DateTime")]
    pub created_at: Timestamp,
    #[schemars(with = "Option<DateTime>")]
    pub started_at: Option<Timestamp>,
    #[schemars(with = "Option<DateTime>")]
    pub ended_at: Option<Timestamp>,
    pub stdout: Output,
    pub stderr: Output,
    pub artifacts: Vec<Artifact>,
    pub artifacts_omitted: Vec<OmittedArtifact>,
    pub isolation: Isolation,
    /// Absent until the task has a sandbox.
    pub versions: Option<Versions>,
    pub egress: Egress,
    /// The name of the secret that each variable stands for.
    pub secrets: BTreeMap<String, String>,
    pub timings: Timings,
    pub usage: Usage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "TaskState")]
pub enum State {
    Queued,
    Running,
    Succeeded,
    Failed,
    TimedOut,
    OutOfMemory,
    Cancelled,
    /// Never the command's fault.
    Error,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskError {
    pub code: String,
    pub message: String,
}

impl TaskError {
    pub fn new(code: &str, message: impl ToString) -> Self {
        Self { code: code.to_owned(), message: message.to_string() }
    }

    pub fn node_lost() -> Self {
        Self::new("node_lost", "its node stopped, or could not reach the database for too long")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Resources")]
pub struct Size {
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl std::fmt::Display for Size {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} CPU, {} MiB memory, {} MiB disk", self.cpus, self.memory_mib, self.disk_mib)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "HostResources")]
pub struct Amounts {
    pub cpus: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TaskOutput")]
pub struct Output {
    /// The first bytes, as text.
    pub preview: String,
    /// How many bytes were kept.
    pub size_bytes: u64,
    /// Bytes were discarded.
    pub truncated: bool,
}

impl Output {
    /// Returns the preview's bytes if they are exactly what was written, or none if invalid UTF-8 may have
    /// been replaced.
    pub fn exact_start(&self) -> &[u8] {
        if self.preview.contains(char::REPLACEMENT_CHARACTER) { &[] } else { self.preview.as_bytes() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    pub path: String,
    pub size_bytes: u64,
    pub sha256: String,
    pub mode: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OmittedArtifact {
    pub path: String,
    pub reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Isolation {
    pub tier: Tier,
    pub runtime: Runtime,
    pub user: String,
    /// The image's own user, if that is root and `user` stood in for it.
    pub replaced_user: Option<String>,
    pub allow_root: bool,
    pub image_digest: String,
    /// Absent until the task has a sandbox.
    pub start: Option<Start>,
}

/// Of what made the sandbox.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Versions {
    pub embercell: String,
    pub host_kernel: String,
    /// Firecracker's version, or the date of runsc's release.
    pub runtime: String,
    /// Both are absent under gVisor, which is its own kernel.
    pub guest_kernel: Option<String>,
    pub guest_kernel_sha256: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Runtime {
    Firecracker,
    Gvisor,
}

impl Runtime {
    pub fn is_weaker_than(self, other: Self) -> bool {
        (self, other) == (Self::Gvisor, Self::Firecracker)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "StartKind")]
pub enum Start {
    Pool,
    Snapshot,
    Cold,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Egress {
    pub requested: RequestedEgress,
    /// Of all its attempts.
    #[serde(flatten)]
    pub ledger: Ledger,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Timings {
    pub queued_ms: Option<f64>,
    pub start_ms: Option<f64>,
    pub run_ms: Option<f64>,
}

/// Measured on the host.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TaskUsage")]
pub struct Usage {
    pub cpu_ms: Option<u64>,
    pub peak_memory_mib: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Upload {
    pub id: Uuid,
    pub tenant: String,
    pub owner: String,
    pub size_bytes: u64,
    pub sha256: String,
    #[schemars(with = "DateTime")]
    pub expires_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next_cursor: Option<String>,
}

impl<T> Page<T> {
    /// Returns all of `items` as a single page.
    pub fn whole(items: Vec<T>) -> Self {
        Self { items, next_cursor: None }
    }

    /// Makes a page of at most `limit` items. The caller passes one extra item if there is a next page.
    pub fn of(mut items: Vec<T>, limit: u32, cursor: impl Fn(&T) -> String) -> Self {
        let has_more = items.len() > limit as usize;
        items.truncate(limit as usize);
        Self { next_cursor: items.last().filter(|_| has_more).map(cursor), items }
    }
}

impl<T> Page<(String, T)> {
    /// As [`Self::of`], for items that come with their cursors.
    pub fn by_cursors(items: Vec<(String, T)>, limit: u32) -> Page<T> {
        let Self { items, next_cursor } = Self::of(items, limit, |(cursor, _)| cursor.clone());
        Page { items: items.into_iter().map(|(_, item)| item).collect(), next_cursor }
    }
}

impl Task {
    /// The stored size of the task's command, output, artifacts and egress record.
    pub fn stored_bytes(&self) -> u64 {
        let command = self.command.iter().map(|word| word.len() as u64);
        let artifacts = self.artifacts.iter().map(|artifact| artifact.size_bytes);
        let asked = self.egress.requested.allow.iter().map(|entry| entry.to_string().len());
        let asked: usize =
            asked.chain(self.secrets.iter().map(|(variable, name)| variable.len() + name.len())).sum();
        let rest =
            [self.stdout.size_bytes, self.stderr.size_bytes, self.egress.ledger.stored_bytes(), asked as u64];
        command.chain(artifacts).chain(rest).sum()
    }

    pub fn output(&self, channel: Channel) -> &Output {
        match channel {
            Channel::Stdout => &self.stdout,
            Channel::Stderr => &self.stderr,
        }
    }

    pub fn output_mut(&mut self, channel: Channel) -> &mut Output {
        match channel {
            Channel::Stdout => &mut self.stdout,
            Channel::Stderr => &mut self.stderr,
        }
    }
}

spelled_as_in_json!(State, Channel, Runtime, Start);

owned_by_fields!(Task);
