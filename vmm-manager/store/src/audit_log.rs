//! Audit rows. One is written in the commit of what it tells of, and never changed.

use embercell_types::time::now;
use jiff::Timestamp;
use serde_json::Value;

use crate::audit::{Event, Head, Selection};
use crate::database::Transaction;
use crate::sql::{Sql, sql};
use crate::{Result, Store};

/// For one commit, which the tasks that run wait for.
const PRUNED_AT_ONCE: i64 = 10_000;

impl Store {
    pub(super) async fn commit_with(&self, mut transaction: Transaction, event: Event) -> Result<()> {
        self.append(&mut transaction, event).await?;
        transaction.commit().await
    }

    pub(super) async fn append(&self, transaction: &mut Transaction, event: Event) -> Result<()> {
        transaction.exclude(&self.node).await?;
        let head =
            sql!("SELECT number, sha256 FROM audit WHERE node = $1 ORDER BY number DESC LIMIT 1", &self.node);
        let head = match transaction.rows(&head).await?.first() {
            Some(row) => Head { number: row.amount("number")?, sha256: row.get("sha256")? },
            None => Head::default(),
        };
        let entry = head.followed_by(&self.node, now(), event);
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
        transaction.run(&insert).await.map(drop)
    }

    /// Returns false, and commits nothing, if `change` finds no row to change.
    pub(super) async fn commit_if_changed(
        &self,
        mut transaction: Transaction,
        change: &Sql,
        event: Event,
    ) -> Result<bool> {
        if !transaction.run(change).await? {
            transaction.roll_back().await;
            return Ok(false);
        }
        self.commit_with(transaction, event).await.map(|()| true)
    }

    /// The same, for a change that is the only one.
    pub(super) async fn change(&self, change: &Sql, event: Event) -> Result<bool> {
        self.commit_if_changed(self.database.begin().await?, change, event).await
    }
}

#[derive(Clone, Copy)]
pub struct AuditRepository<'a>(pub(crate) &'a Store);

impl AuditRepository<'_> {
    /// For what changes nothing else in the database.
    pub async fn add(self, event: Event) -> Result<()> {
        self.0.audit().add_all(vec![event]).await
    }

    pub async fn add_all(self, events: Vec<Event>) -> Result<()> {
        let mut transaction = self.0.database.begin().await?;
        for event in events {
            self.0.append(&mut transaction, event).await?;
        }
        transaction.commit().await
    }

    /// From beyond `cursor`, each with its own. They are as they were stored, for their hashes' sake.
    pub async fn entries(
        self,
        selection: &Selection,
        cursor: Option<u64>,
        limit: u32,
    ) -> Result<Vec<(u64, Value)>> {
        let node = selection.node.as_deref().or((!self.0.is_shared()).then_some(&self.0.node));
        let place = if node.is_some() { "number" } else { "position" };
        let (beyond, order) = if selection.oldest_first { (" > ", "") } else { (" < ", " DESC") };
        let mut query = sql!("SELECT entry, ");
        query.push(place).push(" AS place FROM audit WHERE 1 = 1").bind_some(" AND node = ", node);
        query.bind_some(" AND tenant = ", selection.tenant.as_ref());
        query
            .bind_some(" AND action = ", selection.action.as_ref())
            .bind_some(" AND time >= ", selection.since);
        if let Some(cursor) = cursor {
            query.push(" AND ").push(place).bind(beyond, cursor);
        }
        query.push(" ORDER BY ").push(place).push(order).bind(" LIMIT ", limit);
        self.0.database.all(&query, |row| Ok((row.amount("place")?, row.json("entry")?))).await
    }

    /// Removes some of this node's oldest that are from before `time`, and says so. Returns whether there were any.
    pub async fn prune(self, time: Timestamp) -> Result<bool> {
        let oldest = sql!(
            "SELECT number, time FROM audit WHERE node = $1 ORDER BY number LIMIT $2",
            &self.0.node,
            PRUNED_AT_ONCE
        );
        let oldest =
            self.0.database.all(&oldest, |row| Ok((row.amount("number")?, row.time("time")?))).await?;
        let expired = oldest.iter().take_while(|(_, written)| *written < Some(time));
        let Some(&(through, _)) = expired.last() else { return Ok(false) };
        // First, so that the chain never lacks a head, and no crash leaves a gap unexplained.
        self.0.audit().add(Event::pruned(through)).await?;
        let delete = sql!("DELETE FROM audit WHERE node = $1 AND number <= $2", &self.0.node, through);
        self.0.database.write(&delete).await.map(|_| true)
    }
}
