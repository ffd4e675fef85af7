//! The rows of long-lived sandboxes.

use jiff::Timestamp;
use uuid::Uuid;

use super::conditions::{push_labels, push_scope, push_states, within};
use super::{Idempotency, Result, Store, chartered, usage};
use crate::audit::Event;
use crate::lasting::{SandboxRecord, SandboxState};
use crate::policy::Scope;
use crate::policy::lasting::Charter;
use crate::usage::Consumption;

/// A sandbox matches if it has every label and any of the states.
#[derive(Debug, Clone, Default)]
pub struct SandboxFilter {
    pub labels: Vec<(String, String)>,
    pub states: Vec<SandboxState>,
    pub tenant: Option<String>,
    pub owner: Option<String>,
    pub oldest_first: bool,
}

pub struct SandboxRow<'a> {
    pub record: &'a SandboxRecord,
    pub charter: &'a Charter,
    /// Of its commands.
    pub output_bytes: u64,
}

impl SandboxRow<'_> {
    /// The record, the charter, and all that the sandbox stores.
    fn texts(&self) -> Result<(String, String, i64)> {
        let (record, charter) = (serde_json::to_string(self.record)?, serde_json::to_string(self.charter)?);
        let saved = self.record.saved.as_ref().map_or(0, |saved| saved.size_bytes);
        let bytes = (record.len() + charter.len()) as u64 + saved + self.output_bytes;
        Ok((record, charter, bytes.cast_signed()))
    }
}

impl Store {
    /// All or none. Returns false if the idempotency key is taken.
    pub async fn insert_sandboxes(
        &self,
        rows: Vec<(SandboxRow<'_>, Event)>,
        idempotency: Option<&Idempotency>,
    ) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        for (row, admitted) in rows {
            let ((record, charter, bytes), id) = (row.texts()?, row.record.id.to_string());
            let insert = sqlx::query(
                "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, NULL, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING",
            )
            .bind(&id)
            .bind(&row.record.tenant)
            .bind(&row.record.owner)
            .bind(&self.node)
            .bind(row.record.state.to_string())
            .bind(bytes)
            .bind(idempotency.map(|idempotency| &idempotency.key))
            .bind(idempotency.map(|idempotency| &idempotency.request_sha256))
            .bind(charter)
            .bind(record);
            if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
                return Ok(false);
            }
            for (name, value) in &row.record.labels {
                let insert = sqlx::query("INSERT INTO sandbox_labels VALUES ($1, $2, $3)");
                insert.bind(&id).bind(name).bind(value).execute(&mut *transaction).await?;
            }
            self.append(&mut transaction, admitted).await?;
        }
        Ok(transaction.commit().await.map(|()| true)?)
    }

    pub async fn update_sandbox(
        &self,
        row: SandboxRow<'_>,
        event: Option<Event>,
        used: Option<&Consumption>,
    ) -> Result<()> {
        let ((record, charter, bytes), mut transaction) = (row.texts()?, self.writer.begin().await?);
        sqlx::query(
            "UPDATE sandboxes SET state = $1, ended_at = $2, stored_bytes = $3, charter = $4, record = $5 WHERE id = $6",
        )
        .bind(row.record.state.to_string())
        .bind(row.record.ended_at.map(Timestamp::as_millisecond))
        .bind(bytes)
        .bind(charter)
        .bind(record)
        .bind(row.record.id.to_string())
        .execute(&mut *transaction)
        .await?;
        if let Some(used) = used {
            usage::add(&mut transaction, &row.record.tenant, used).await?;
        }
        if let Some(event) = event {
            self.append(&mut transaction, event).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn delete_sandboxes(&self, ids: &[Uuid]) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        for id in ids {
            let delete = sqlx::query("DELETE FROM sandboxes WHERE id = $1");
            delete.bind(id.to_string()).execute(&mut *transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn sandbox(&self, scope: Scope<'_>, id: Uuid) -> Result<Option<(SandboxRecord, Charter)>> {
        let mut query = within("SELECT record, charter FROM sandboxes", scope);
        query.push(" AND id = ").push_bind(id.to_string());
        query.build_query_as().fetch_optional(&self.readers).await?.map(chartered).transpose()
    }

    /// From beyond `cursor`.
    pub async fn sandbox_ids(
        &self,
        scope: Scope<'_>,
        filter: &SandboxFilter,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Uuid>> {
        let mut query = within("SELECT id FROM sandboxes", scope);
        push_scope(&mut query, Scope { tenant: filter.tenant.as_deref(), owner: filter.owner.as_deref() });
        push_labels(&mut query, "SELECT 1 FROM sandbox_labels WHERE sandbox = sandboxes.id", &filter.labels);
        push_states(&mut query, &filter.states);
        let (beyond, order) = if filter.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        if let Some(cursor) = cursor {
            query.push(format_args!(" AND id {beyond} ")).push_bind(cursor.to_string());
        }
        query.push(format_args!(" ORDER BY id {order} LIMIT ")).push_bind(i64::from(limit));
        let ids: Vec<String> = query.build_query_scalar().fetch_all(&self.readers).await?;
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    /// Oldest first.
    pub async fn unfinished_sandboxes(&self) -> Result<Vec<(SandboxRecord, Charter)>> {
        let query = sqlx::query_as(
            "SELECT record, charter FROM sandboxes WHERE ended_at IS NULL AND node = $1 ORDER BY id",
        );
        query.bind(&self.node).fetch_all(&self.readers).await?.into_iter().map(chartered).collect()
    }

    /// Of every sandbox and snapshot.
    pub async fn lasting_ids(&self) -> Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT id FROM sandboxes UNION ALL SELECT id FROM snapshots");
        Ok(query.fetch_all(&self.readers).await?)
    }
}
