//! Audit rows. Each is committed together with the change that it records, and is never updated.

use jiff::Timestamp;
use serde_json::Value;

use crate::audit::{Event, Selection};
use crate::context::Context;
use crate::error::Result;
use crate::sql::sql;

/// Bounds one deletion, because other writers wait for it.
const PRUNED_AT_ONCE: i64 = 10_000;

#[derive(Clone, Copy)]
pub struct AuditRepository<'a> {
    pub(crate) context: &'a Context,
}

impl AuditRepository<'_> {
    /// Records an event that changes nothing else in the database.
    pub async fn add(self, event: Event) -> Result<()> {
        self.add_all(vec![event]).await
    }

    pub async fn add_all(self, events: Vec<Event>) -> Result<()> {
        let steps = events.into_iter().map(|event| self.context.audit(event)).collect();
        self.context.database.begin().await?.commit_with(steps).await
    }

    /// The entries after `cursor`, each with its own cursor. They are raw JSON, so that their hashes still match.
    pub async fn entries(
        self,
        selection: &Selection,
        cursor: Option<u64>,
        limit: u32,
    ) -> Result<Vec<(u64, Value)>> {
        let node = selection.node.as_deref().or((!self.context.is_shared()).then_some(&self.context.node));
        let column = if node.is_some() { "number" } else { "position" };
        let (beyond, order) = if selection.oldest_first { (" > ", "") } else { (" < ", " DESC") };
        let mut query = sql!("SELECT entry, ");
        query.push(column).push(" AS sort_key FROM audit WHERE 1 = 1").bind_some(" AND node = ", node);
        query.bind_some(" AND tenant = ", selection.tenant.as_ref());
        query
            .bind_some(" AND action = ", selection.action.as_ref())
            .bind_some(" AND time >= ", selection.since);
        if let Some(cursor) = cursor {
            query.push(" AND ").push(column).bind(beyond, cursor);
        }
        query.push(" ORDER BY ").push(column).push(order).bind(" LIMIT ", limit);
        self.context.database.all(&query, |row| Ok((row.amount("sort_key")?, row.json("entry")?))).await
    }

    /// Removes a batch of this node's entries from before `time`, and logs that. Returns whether there were any.
    pub async fn prune(self, time: Timestamp) -> Result<bool> {
        let oldest = sql!(
            "SELECT number, time FROM audit WHERE node = $1 ORDER BY number LIMIT $2",
            &self.context.node,
            PRUNED_AT_ONCE
        );
        let oldest =
            self.context.database.all(&oldest, |row| Ok((row.amount("number")?, row.time("time")?))).await?;
        let expired = oldest.iter().take_while(|(_, written)| *written < Some(time));
        let Some(&(through, _)) = expired.last() else { return Ok(false) };
        // This entry is written first, so that the chain never lacks a head, and no crash leaves a gap unexplained.
        self.add(Event::pruned(through)).await?;
        let delete = sql!("DELETE FROM audit WHERE node = $1 AND number <= $2", &self.context.node, through);
        self.context.database.write(&delete).await.map(|_| true)
    }
}
