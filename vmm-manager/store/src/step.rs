//! The parts of a transaction whose results the caller does not need, so that they can be sent together.

use embercell_types::time::now;

use crate::audit::{Event, Head};
use crate::error::Result;
use crate::sql::{Row, Sql, sql};

#[derive(Clone)]
pub enum Step {
    Run(Sql),
    /// Appends an entry to the node's audit chain. The entry depends on the chain's head, so it can be made only
    /// once other writers are locked out.
    Audit {
        node: String,
        event: Event,
    },
}

pub fn select_audit_head(node: &str) -> Sql {
    sql!("SELECT number, sha256 FROM audit WHERE node = $1 ORDER BY number DESC LIMIT 1", node)
}

/// Reads the result of [`select_audit_head`].
pub fn audit_head(rows: &[Row]) -> Result<Head> {
    let Some(row) = rows.first() else { return Ok(Head::default()) };
    Ok(Head { number: row.amount("number")?, sha256: row.get("sha256")? })
}

/// Returns the statement that appends `event` after `head`, and the new head.
pub fn insert_audit_entry(head: Head, node: &str, event: Event) -> Result<(Sql, Head)> {
    let entry = head.followed_by(node, now(), event);
    let insert = sql!(
        "INSERT INTO audit (node, number, time, tenant, action, sha256, entry) VALUES ($1, $2, $3, $4, $5, $6, $7)",
        &entry.node,
        entry.number,
        entry.time,
        entry.event.tenant.as_ref(),
        &entry.event.action,
        &entry.sha256,
        serde_json::to_string(&entry)?,
    );
    Ok((insert, Head { number: entry.number, sha256: entry.sha256 }))
}
