//! What a tenant's tasks and sandboxes have used, as the host measured it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::egress::ledger::{Allowed, Ledger};
use crate::record::{Size, Task, Usage};
use crate::time::DateTime;

/// Usage is kept by the hour in which each attempt ended.
const HOUR_MS: i64 = 3_600_000;

/// In whole numbers, so that sums are exact.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Consumption {
    pub tasks: u64,
    pub run_ms: u64,
    pub cpu_ms: u64,
    /// The sandbox's size, times the time that the command ran.
    pub reserved_memory_mib_ms: u64,
    /// The same with the sandbox's measured peak.
    pub peak_memory_mib_ms: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub artifact_bytes: u64,
    pub egress_sent_bytes: u64,
    pub egress_received_bytes: u64,
}

impl Consumption {
    /// The usage of an attempt that has ended. Input and egress span all attempts, so they are counted with
    /// the last.
    pub fn of(task: &Task, input_bytes: u64, is_last: bool) -> Self {
        let run_ms = task.timings.run_ms.unwrap_or(0.0).round() as u64;
        let attempt = Self {
            output_bytes: task.stdout.size_bytes + task.stderr.size_bytes,
            artifact_bytes: task.artifacts.iter().map(|artifact| artifact.size_bytes).sum(),
            ..Self::of_run(run_ms, task.resources, &task.usage)
        };
        if is_last {
            Self { tasks: 1, input_bytes, ..attempt }.with_egress(&task.egress.ledger)
        } else {
            attempt
        }
    }

    pub fn of_run(run_ms: u64, size: Size, usage: &Usage) -> Self {
        Self {
            run_ms,
            cpu_ms: usage.cpu_ms.unwrap_or(0),
            reserved_memory_mib_ms: run_ms * u64::from(size.memory_mib),
            peak_memory_mib_ms: run_ms * usage.peak_memory_mib.unwrap_or(0),
            ..Self::default()
        }
    }

    pub fn with_egress(self, ledger: &Ledger) -> Self {
        let sum = |bytes: fn(&Allowed) -> u64| ledger.allowed.iter().map(bytes).fold(0, u64::saturating_add);
        Self {
            egress_sent_bytes: sum(|row| row.bytes_sent),
            egress_received_bytes: sum(|row| row.bytes_received),
            ..self
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TenantUsage {
    pub tenant: String,
    /// Both are the start of an hour.
    #[schemars(with = "Option<DateTime>")]
    pub since: Option<Timestamp>,
    #[schemars(with = "Option<DateTime>")]
    pub until: Option<Timestamp>,
    #[serde(flatten)]
    pub total: Consumption,
}

pub fn hour_of(time: Timestamp) -> Timestamp {
    Timestamp::from_millisecond(time.as_millisecond().div_euclid(HOUR_MS) * HOUR_MS).unwrap_or(time)
}
