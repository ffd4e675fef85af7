//! Task rows.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sqlx::{QueryBuilder, Row, Sqlite, SqliteConnection};
use uuid::Uuid;

use super::conditions::{push_labels, push_scope, push_states, within};
use super::{Idempotency, Result, Store, parsed, time, usage};
use crate::audit::Event;
use crate::policy::{Plan, Scope};
use crate::receipt::Envelope;
use crate::record::{State, Task};
use crate::usage::Consumption;

/// A task matches if it has every label and any of the states.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Filter {
    pub labels: Vec<(String, String)>,
    pub states: Vec<State>,
    pub tenant: Option<String>,
    pub owner: Option<String>,
}

pub struct Unfinished {
    pub task: Task,
    pub plan: Plan,
    pub cancel_requested: bool,
}

impl Store {
    /// Returns false, and stores nothing, if the idempotency key is taken.
    pub async fn insert_task(
        &self,
        task: &Task,
        plan: &Plan,
        idempotency: Option<&Idempotency>,
        admitted: Event,
    ) -> Result<bool> {
        let insert = sqlx::query(
            "INSERT INTO tasks (id, tenant, owner, node, state, idempotency_key, request_sha256, plan, record) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING",
        )
        .bind(task.id.to_string())
        .bind(&task.tenant)
        .bind(&task.owner)
        .bind(&self.node)
        .bind(task.state.to_string())
        .bind(idempotency.map(|idempotency| &idempotency.key))
        .bind(idempotency.map(|idempotency| &idempotency.request_sha256))
        .bind(serde_json::to_string(plan)?)
        .bind(serde_json::to_string(task)?);

        let mut transaction = self.writer.begin().await?;
        if insert.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Ok(false);
        }
        for (name, value) in &task.labels {
            sqlx::query("INSERT INTO task_labels (task, name, value) VALUES ($1, $2, $3)")
                .bind(task.id.to_string())
                .bind(name)
                .bind(value)
                .execute(&mut *transaction)
                .await?;
        }
        self.commit_with(transaction, admitted).await.map(|()| true)
    }

    pub async fn mark_running(&self, task: &Task) -> Result<()> {
        let update = sqlx::query("UPDATE tasks SET state = $1, record = $2 WHERE id = $3");
        let update =
            update.bind(task.state.to_string()).bind(serde_json::to_string(task)?).bind(task.id.to_string());
        Ok(update.execute(&self.writer).await.map(drop)?)
    }

    /// The task is done, or queued again.
    pub async fn end_attempt(
        &self,
        task: &Task,
        receipt: Option<&Envelope>,
        used: &Consumption,
    ) -> Result<()> {
        let (record, receipt) =
            (serde_json::to_string(task)?, receipt.map(serde_json::to_string).transpose()?);
        let texts = record.len() + receipt.as_ref().map_or(0, String::len);
        let bytes = if task.done { texts as u64 + task.stored_bytes() } else { 0 };
        let mut transaction = self.writer.begin().await?;
        charge_tenant(&mut transaction, task.id, bytes).await?;
        usage::add(&mut transaction, &task.tenant, used).await?;
        sqlx::query(
            "UPDATE tasks SET state = $1, record = $2, stored_bytes = $3, receipt = $4, ended_at = $5, \
             plan = CASE WHEN $5 IS NULL THEN plan END WHERE id = $6",
        )
        .bind(task.state.to_string())
        .bind(record)
        .bind(bytes.cast_signed())
        .bind(receipt)
        .bind(task.ended_at.map(Timestamp::as_millisecond))
        .bind(task.id.to_string())
        .execute(&mut *transaction)
        .await?;
        Ok(transaction.commit().await?)
    }

    /// Marks the unfinished tasks that match, or just the one with `id`, and returns their ids.
    pub async fn request_cancel(
        &self,
        scope: Scope<'_>,
        filter: &Filter,
        id: Option<Uuid>,
    ) -> Result<Vec<Uuid>> {
        let mut query = matching("UPDATE tasks SET cancel_requested = 1", scope, filter);
        if let Some(id) = id {
            query.push(" AND id = ").push_bind(id.to_string());
        }
        query.push(" AND state IN ('queued', 'running') RETURNING id");
        let ids: Vec<String> = query.build_query_scalar().fetch_all(&self.writer).await?;
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    pub async fn delete_tasks(&self, ids: &[Uuid]) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        for id in ids {
            charge_tenant(&mut transaction, *id, 0).await?;
            sqlx::query("DELETE FROM tasks WHERE id = $1")
                .bind(id.to_string())
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }

    /// The tasks and sandboxes that ended longest ago, each with that time and its stored bytes.
    pub async fn oldest_finished(&self, limit: u32) -> Result<Vec<(Uuid, Timestamp, u64)>> {
        let query = sqlx::query(
            "SELECT id, ended_at, stored_bytes FROM tasks WHERE ended_at IS NOT NULL UNION ALL \
             SELECT id, ended_at, stored_bytes FROM sandboxes WHERE ended_at IS NOT NULL ORDER BY ended_at LIMIT $1",
        );
        let rows = query.bind(i64::from(limit)).fetch_all(&self.readers).await?;
        let read = |row| {
            let (id, ended_at) = (parsed(row, "id")?, time(row, "ended_at")?.unwrap_or_default());
            Ok((id, ended_at, row.try_get::<i64, _>("stored_bytes")?.cast_unsigned()))
        };
        rows.iter().map(read).collect()
    }

    /// Of every finished task and sandbox.
    pub async fn finished_bytes(&self) -> Result<u64> {
        let sum = sqlx::query_scalar::<_, i64>(
            "SELECT COALESCE(SUM(task_bytes), 0) \
             + (SELECT COALESCE(SUM(stored_bytes), 0) FROM sandboxes WHERE ended_at IS NOT NULL) FROM tenants",
        );
        Ok(sum.fetch_one(&self.readers).await?.cast_unsigned())
    }

    pub async fn receipt(&self, id: Uuid) -> Result<Option<Envelope>> {
        let query = sqlx::query_scalar("SELECT receipt FROM tasks WHERE id = $1").bind(id.to_string());
        let receipt: Option<Option<String>> = query.fetch_optional(&self.readers).await?;
        Ok(receipt.flatten().as_deref().map(serde_json::from_str).transpose()?)
    }

    pub async fn task(&self, scope: Scope<'_>, id: Uuid) -> Result<Option<Task>> {
        let mut query = within("SELECT record FROM tasks", scope);
        query.push(" AND id = ").push_bind(id.to_string());
        let record: Option<String> = query.build_query_scalar().fetch_optional(&self.readers).await?;
        Ok(record.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// The ids and sizes in bytes of the newest matching tasks.
    pub async fn task_ids(
        &self,
        scope: Scope<'_>,
        filter: &Filter,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<(Uuid, u64)>> {
        // An index has the order only within one state, so each is asked for apart, in one snapshot.
        let parts: Vec<&[State]> = match filter.states.is_empty() || !filter.labels.is_empty() {
            true => vec![&filter.states],
            false => filter.states.chunks(1).collect(),
        };
        let (mut snapshot, mut found) = (self.readers.begin().await?, BTreeMap::new());
        for states in parts {
            let mut query =
                newest(scope, &Filter { states: states.to_vec(), ..filter.clone() }, before, limit);
            let rows: Vec<(String, i64)> = query.build_query_as().fetch_all(&mut *snapshot).await?;
            let parsed = |(id, bytes): (String, i64)| Some((id.parse::<Uuid>().ok()?, bytes.cast_unsigned()));
            found.extend(rows.into_iter().filter_map(parsed));
        }
        snapshot.commit().await?;
        Ok(found.into_iter().rev().take(limit as usize).collect())
    }

    /// Oldest first.
    pub async fn unfinished_tasks(&self) -> Result<Vec<Unfinished>> {
        let rows: Vec<(String, String, i64)> = sqlx::query_as(
            "SELECT record, plan, cancel_requested FROM tasks \
             WHERE state IN ('queued', 'running') AND node = $1 ORDER BY id",
        )
        .bind(&self.node)
        .fetch_all(&self.readers)
        .await?;
        let unfinished = rows.into_iter().map(|(record, plan, cancel_requested)| {
            Ok(Unfinished {
                task: serde_json::from_str(&record)?,
                plan: serde_json::from_str(&plan)?,
                cancel_requested: cancel_requested != 0,
            })
        });
        unfinished.collect()
    }
}

/// For before a task's `stored_bytes` become `bytes`. With the sum in step, a quota is checked without a scan.
async fn charge_tenant(connection: &mut SqliteConnection, id: Uuid, bytes: u64) -> Result<()> {
    let update = sqlx::query(
        "UPDATE tenants SET task_bytes = task_bytes + $1 - (SELECT stored_bytes FROM tasks WHERE id = $2) \
         WHERE name = (SELECT tenant FROM tasks WHERE id = $2)",
    );
    update.bind(bytes.cast_signed()).bind(id.to_string()).execute(connection).await?;
    Ok(())
}

fn newest(scope: Scope<'_>, filter: &Filter, before: Option<Uuid>, limit: u32) -> QueryBuilder<Sqlite> {
    let (mut query, id) = match filter.labels.first() {
        None => (matching("SELECT id, octet_length(record) FROM tasks", scope, filter), "id"),
        // SQLite keeps the order of a CROSS JOIN, so the label's index leads, however rare the label is.
        Some((name, value)) => {
            let join = "SELECT id, octet_length(record) FROM task_labels AS first CROSS JOIN tasks";
            let mut query = matching(join, scope, filter);
            query.push(" AND id = first.task AND first.name = ").push_bind(name);
            query.push(" AND first.value = ").push_bind(value);
            (query, "first.task")
        }
    };
    if let Some(before) = before {
        query.push(format_args!(" AND {id} < ")).push_bind(before.to_string());
    }
    query.push(format_args!(" ORDER BY {id} DESC LIMIT ")).push_bind(i64::from(limit));
    query
}

fn matching(start: &'static str, scope: Scope<'_>, filter: &Filter) -> QueryBuilder<Sqlite> {
    let mut query = within(start, scope);
    push_scope(&mut query, Scope { tenant: filter.tenant.as_deref(), owner: filter.owner.as_deref() });
    push_labels(&mut query, "SELECT 1 FROM task_labels WHERE task = tasks.id", &filter.labels);
    push_states(&mut query, &filter.states);
    query
}
