//! A task that is queued or running, as a node needs it in order to run it.

use embercell_policy::Plan;
use embercell_types::record::Task;

use crate::error::Result;
use crate::sql::{Row, record};

pub struct Unfinished {
    pub task: Task,
    pub plan: Plan,
    pub cancel_requested: bool,
    /// The task's share of its tenant's fleet-wide quotas is reserved. Always true on a single host.
    pub is_reserved: bool,
    /// The node that had the task was lost.
    pub is_orphaned: bool,
}

pub fn unfinished(row: &Row) -> Result<Unfinished> {
    Ok(Unfinished {
        task: record(row)?,
        plan: row.json("plan")?,
        cancel_requested: row.flag("cancel_requested")?,
        is_reserved: row.flag("is_seated")?,
        is_orphaned: row.flag("is_forsaken")?,
    })
}
