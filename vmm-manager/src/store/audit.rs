//! Audit rows. One is written in the commit of what it tells of, and never changed.

use jiff::Timestamp;
use serde_json::Value;
use sqlx::sqlite::SqliteQueryResult;
use sqlx::{QueryBuilder, Sqlite, SqliteConnection, Transaction};

use super::{Result, Store};
use crate::audit::{Event, Head, Selection};
use crate::util::now;

/// For one commit, which the tasks that run wait for.
const PRUNED_AT_ONCE: i64 = 10_000;

impl Store {
    /// The transaction must have written already, so that no other can append meanwhile.
    pub(super) async fn commit_with(
        &self,
        mut transaction: Transaction<'_, Sqlite>,
        event: Event,
    ) -> Result<()> {
        self.append(&mut transaction, event).await?;
        Ok(transaction.commit().await?)
    }

    pub(super) async fn append(&self, transaction: &mut SqliteConnection, event: Event) -> Result<()> {
        let head =
            sqlx::query_as("SELECT number, sha256 FROM audit WHERE node = $1 ORDER BY number DESC LIMIT 1");
        let head: Option<(i64, String)> = head.bind(&self.node).fetch_optional(&mut *transaction).await?;
        let head = head
            .map_or_else(Head::default, |(number, sha256)| Head { number: number.cast_unsigned(), sha256 });
        let entry = head.followed_by(&self.node, now(), event);
        sqlx::query("INSERT INTO audit (node, number, time, tenant, action, sha256, entry) VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(&entry.node)
            .bind(entry.number.cast_signed())
            .bind(entry.time.as_millisecond())
            .bind(&entry.event.tenant)
            .bind(&entry.event.action)
            .bind(&entry.sha256)
            .bind(serde_json::to_string(&entry)?)
            .execute(&mut *transaction)
            .await?;
        Ok(())
    }

    /// Returns false, and commits nothing, if `change` found no row to change.
    pub(super) async fn commit_if_changed(
        &self,
        transaction: Transaction<'_, Sqlite>,
        change: SqliteQueryResult,
        event: Event,
    ) -> Result<bool> {
        if change.rows_affected() == 0 {
            return Ok(false);
        }
        self.commit_with(transaction, event).await.map(|()| true)
    }

    /// For what changes nothing else in the database.
    pub async fn audit(&self, event: Event) -> Result<()> {
        self.audit_all(vec![event]).await
    }

    pub async fn audit_all(&self, events: Vec<Event>) -> Result<()> {
        let mut transaction = self.writer.begin_with("BEGIN IMMEDIATE").await?;
        for event in events {
            self.append(&mut transaction, event).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// This node's, from beyond the one numbered `cursor`. They are as they were stored, for their hashes' sake.
    pub async fn audit_entries(
        &self,
        selection: &Selection,
        cursor: Option<u64>,
        limit: u32,
    ) -> Result<Vec<Value>> {
        let mut query = QueryBuilder::new("SELECT entry FROM audit WHERE node = ");
        query.push_bind(&self.node);
        for (condition, value) in
            [(" AND tenant = ", &selection.tenant), (" AND action = ", &selection.action)]
        {
            if let Some(value) = value {
                query.push(condition).push_bind(value);
            }
        }
        if let Some(since) = selection.since {
            query.push(" AND time >= ").push_bind(since.as_millisecond());
        }
        let (beyond, order) =
            if selection.oldest_first { (" AND number > ", "") } else { (" AND number < ", " DESC") };
        if let Some(cursor) = cursor {
            query.push(beyond).push_bind(i64::try_from(cursor).unwrap_or(i64::MAX));
        }
        query.push(" ORDER BY number").push(order).push(" LIMIT ").push_bind(i64::from(limit));
        let entries: Vec<String> = query.build_query_scalar().fetch_all(&self.readers).await?;
        entries.iter().map(|entry| Ok(serde_json::from_str(entry)?)).collect()
    }

    /// Removes some of the oldest that are from before `time`, and says so. Returns whether there were any.
    pub async fn prune_audit(&self, time: Timestamp) -> Result<bool> {
        let oldest =
            sqlx::query_as("SELECT number, time FROM audit WHERE node = $1 ORDER BY number LIMIT $2");
        let oldest: Vec<(i64, i64)> =
            oldest.bind(&self.node).bind(PRUNED_AT_ONCE).fetch_all(&self.readers).await?;
        let expired = oldest.iter().take_while(|(_, written)| *written < time.as_millisecond());
        let Some((through, _)) = expired.last() else { return Ok(false) };
        // First, so that the chain never lacks a head, and no crash leaves a gap unexplained.
        self.audit(Event::pruned(through.cast_unsigned())).await?;
        let delete = sqlx::query("DELETE FROM audit WHERE node = $1 AND number <= $2");
        Ok(delete.bind(&self.node).bind(through).execute(&self.writer).await.map(|_| true)?)
    }
}
