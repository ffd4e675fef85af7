//! Task rows.

use std::collections::{BTreeMap, BTreeSet};

use embercell_policy::{Plan, Scope};
use embercell_types::receipt::Envelope;
use embercell_types::record::{State, Task};
use embercell_types::usage::Consumption;
use embercell_types::visibility::Visibility;
use jiff::Timestamp;
use uuid::Uuid;

use crate::audit::Event;
use crate::conditions::{push_labels, push_one_of, push_scope, shown_in, within};
use crate::context::Context;
use crate::error::Result;
use crate::fleet::placements::{self, Arrival, Placement, PlacementRepository};
use crate::idempotency::{self, Idempotency};
use crate::sql::{Row, Sql, id, record, sql};
use crate::step::Step;
use crate::unfinished::{Unfinished, unfinished};
use crate::usage;

/// How many tasks one transaction marks as cancelled. Other writers get a turn between two of them.
const CANCELLED_AT_ONCE: usize = 50;

/// A task matches if it has every label and any of the states.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Filter {
    pub labels: Vec<(String, String)>,
    pub states: Vec<State>,
    pub tenant: Option<String>,
    pub owner: Option<String>,
}

/// Keeps the tenant's total up to date, so that its quota is checked without a scan.
fn charge_tenant(tenant: &str, bytes: i64) -> Step {
    Step::Run(sql!("UPDATE tenants SET task_bytes = task_bytes + $1 WHERE name = $2", bytes, tenant))
}

fn newest(scope: Scope<'_>, filter: &Filter, before: Option<Uuid>, limit: u32) -> Sql {
    let (mut query, id) = match filter.labels.first() {
        None => (
            matching("SELECT id, CAST(octet_length(record) AS BIGINT) AS bytes FROM tasks", scope, filter),
            "id",
        ),
        // SQLite keeps the order of a CROSS JOIN, so the label's index leads, however rare the label is.
        Some((name, value)) => {
            let join = "SELECT id, CAST(octet_length(record) AS BIGINT) AS bytes FROM task_labels AS first CROSS JOIN tasks";
            let mut query = matching(join, scope, filter);
            query.bind(" AND id = first.task AND first.name = ", name).bind(" AND first.value = ", value);
            (query, "first.task")
        }
    };
    if let Some(before) = before {
        query.push(" AND ").push(id).bind(" < ", before);
    }
    query.push(" ORDER BY ").push(id).bind(" DESC LIMIT ", limit);
    query
}

/// The inner query keeps SQLite from choosing an index of all the tenant's tasks for the filter.
fn newest_shared(scope: Scope<'_>, filter: &Filter, before: Option<Uuid>, limit: u32) -> Sql {
    let start = "SELECT id, CAST(octet_length(record) AS BIGINT) AS bytes FROM tasks";
    let mut query = matching(start, Scope { tenant: None, owner: None }, filter);
    query
        .push(" AND id IN (SELECT id FROM tasks WHERE visibility = 'tenant'")
        .bind_some(" AND tenant = ", scope.tenant);
    query.bind_some(" AND id < ", before).bind(") ORDER BY id DESC LIMIT ", limit);
    query
}

fn matching(start: &'static str, scope: Scope<'_>, filter: &Filter) -> Sql {
    let mut query = within(start, scope);
    push_scope(&mut query, Scope { tenant: filter.tenant.as_deref(), owner: filter.owner.as_deref() });
    push_labels(&mut query, "SELECT 1 FROM task_labels WHERE task = tasks.id", &filter.labels);
    push_one_of(&mut query, "state", &filter.states);
    query
}

#[derive(Clone, Copy)]
pub struct TaskRepository<'a> {
    pub(crate) context: &'a Context,
}

impl TaskRepository<'_> {
    /// Stores a task with its audit entry. `arrival` must be given in a fleet, and only there.
    pub async fn insert(
        self,
        task: &Task,
        plan: &Plan,
        idempotency: Option<&Idempotency>,
        admitted: Event,
        arrival: Option<Arrival>,
    ) -> Result<Placement> {
        let insert = sql!(
            "INSERT INTO tasks (id, tenant, owner, node, state, idempotency_key, request_sha256, plan, record, \
             visibility) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING",
            task.id,
            &task.tenant,
            &task.owner,
            &self.context.node,
            task.state.to_string(),
            idempotency.map(|idempotency| &idempotency.key),
            idempotency.map(|idempotency| &idempotency.request_sha256),
            serde_json::to_string(plan)?,
            serde_json::to_string(task)?,
            task.visibility.to_string(),
        );
        let label = |(name, value): (&String, &String)| {
            Step::Run(sql!(
                "INSERT INTO task_labels (task, name, value) VALUES ($1, $2, $3)",
                task.id,
                name,
                value
            ))
        };
        let mut steps = Vec::from_iter(task.labels.iter().map(label));
        steps.push(self.context.audit(admitted));
        let Some(arrival) = &arrival else {
            let is_new = self.context.database.begin().await?.commit_if_changed(insert, steps).await?;
            return Ok(if is_new { Placement::Reserved } else { Placement::Duplicate });
        };
        let once = || async {
            let mut transaction = self.context.database.begin().await?;
            if !transaction.run(&insert).await? {
                return transaction.roll_back(Placement::Duplicate).await;
            }
            transaction.run_steps(steps.clone()).await?;
            let placed =
                placements::insert(self.context, &mut transaction, task.id, &task.tenant, plan, arrival)
                    .await?;
            match placed.is_refusal() {
                true => transaction.roll_back(placed).await,
                false => transaction.commit().await.map(|()| placed),
            }
        };
        self.context.database.persist(once).await
    }

    /// Returns false, and changes nothing, if the task is no longer this node's.
    pub async fn mark_running(self, task: &Task) -> Result<bool> {
        let record = serde_json::to_string(task)?;
        let mut update = sql!(
            "UPDATE tasks SET state = $1, record = $2 WHERE id = $3",
            task.state.to_string(),
            record,
            task.id
        );
        Ok(!self
            .context
            .database
            .write(self.context.fence(&mut update).push(" RETURNING id"))
            .await?
            .is_empty())
    }

    /// Stores a task that is done or queued again. Returns false, and changes nothing, if it is no longer this node's.
    pub async fn end_attempt(
        self,
        task: &Task,
        receipt: Option<&Envelope>,
        used: &Consumption,
    ) -> Result<bool> {
        let record = serde_json::to_string(task)?;
        let receipt = receipt.map(serde_json::to_string).transpose()?;
        let texts = record.len() + receipt.as_ref().map_or(0, String::len);
        let bytes = if task.done { texts as u64 + task.stored_bytes() } else { 0 };
        let mut update = sql!(
            "UPDATE tasks SET state = $1, record = $2, stored_bytes = $3, receipt = $4, ended_at = $5, \
             plan = CASE WHEN $5 IS NULL THEN plan END WHERE id = $6 AND ended_at IS NULL AND record <> $2",
            task.state.to_string(),
            record,
            bytes,
            receipt,
            task.ended_at,
            task.id,
        );
        self.context.fence(&mut update);
        let mut steps =
            vec![charge_tenant(&task.tenant, bytes.cast_signed()), Step::Run(usage::add(&task.tenant, used))];
        if self.context.is_shared() {
            steps.push(Step::Run(if task.done {
                placements::delete(task.id)
            } else {
                placements::requeue(task.id)
            }));
        }
        self.context.database.begin().await?.commit_if_changed(update, steps).await
    }

    /// Marks the unfinished tasks that match, or just the one with `only`, and returns their ids.
    ///
    /// It takes several commits, so after an error or a crash only the oldest of them may be marked.
    pub async fn request_cancel(
        self,
        scope: Scope<'_>,
        filter: &Filter,
        only: Option<Uuid>,
    ) -> Result<Vec<Uuid>> {
        const IS_UNFINISHED: &str = " AND state IN ('queued', 'running')";
        let mut query = matching("SELECT id FROM tasks", scope, filter);
        query.bind_some(" AND id = ", only).push(IS_UNFINISHED);
        let mut found = self.context.database.all(&query, id).await?;
        found.sort_unstable();
        let mut marked = Vec::new();
        for ids in found.chunks(CANCELLED_AT_ONCE) {
            let mut update = sql!("UPDATE tasks SET cancel_requested = 1 WHERE 1 = 1");
            push_one_of(&mut update, "id", ids);
            push_one_of(&mut update, "state", &filter.states);
            for row in self.context.database.write(update.push(IS_UNFINISHED).push(" RETURNING id")).await? {
                marked.push(id(&row)?);
            }
        }
        Ok(marked)
    }

    /// Rows are locked in order, because other nodes may be deleting some of the same.
    pub async fn delete(self, ids: &[Uuid]) -> Result<()> {
        let mut transaction = self.context.database.begin().await?;
        let mut freed = BTreeMap::<String, i64>::new();
        for id in BTreeSet::from_iter(ids) {
            let delete = sql!("DELETE FROM tasks WHERE id = $1 RETURNING tenant, stored_bytes", *id);
            for row in transaction.rows(&delete).await? {
                *freed.entry(row.get("tenant")?).or_default() += row.get::<i64>("stored_bytes")?;
            }
        }
        transaction
            .commit_with(freed.iter().map(|(tenant, bytes)| charge_tenant(tenant, -bytes)).collect())
            .await
    }

    /// The tasks and sandboxes that ended longest ago, each with that time and its stored bytes.
    pub async fn oldest_finished(self, limit: u32) -> Result<Vec<(Uuid, Timestamp, u64)>> {
        let query = sql!(
            "SELECT id, ended_at, stored_bytes FROM tasks WHERE ended_at IS NOT NULL UNION ALL \
             SELECT id, ended_at, stored_bytes FROM sandboxes WHERE ended_at IS NOT NULL ORDER BY ended_at LIMIT $1",
            limit,
        );
        let read = |row: &Row| {
            Ok((id(row)?, row.time("ended_at")?.unwrap_or_default(), row.amount("stored_bytes")?))
        };
        self.context.database.all(&query, read).await
    }

    /// The bytes that all finished tasks and sandboxes store.
    pub async fn finished_bytes(self) -> Result<u64> {
        let sum = sql!(
            "SELECT CAST(COALESCE(SUM(task_bytes), 0) + (SELECT COALESCE(SUM(stored_bytes), 0) FROM sandboxes \
             WHERE ended_at IS NOT NULL) AS BIGINT) AS amount FROM tenants"
        );
        self.context.database.amount(&sum).await
    }

    pub async fn receipt(self, id: Uuid) -> Result<Option<Envelope>> {
        let query = sql!("SELECT receipt FROM tasks WHERE id = $1 AND receipt IS NOT NULL", id);
        self.context.database.first(&query, |row| row.json("receipt")).await
    }

    pub async fn get(self, scope: Scope<'_>, id: Uuid) -> Result<Option<Task>> {
        let read = |row: &Row| Ok(Task { visibility: row.parsed("visibility")?, ..record(row)? });
        self.context
            .database
            .first(shown_in("SELECT record, visibility FROM tasks", scope).bind(" AND id = ", id), read)
            .await
    }

    /// Returns `None` if the task is not visible in `scope`.
    pub async fn visibility(self, scope: Scope<'_>, id: Uuid) -> Result<Option<Visibility>> {
        let mut query = shown_in("SELECT visibility FROM tasks", scope);
        self.context.database.first(query.bind(" AND id = ", id), |row| row.parsed("visibility")).await
    }

    pub async fn set_visibility(self, task: &Task, event: Event) -> Result<()> {
        let update =
            sql!("UPDATE tasks SET visibility = $1 WHERE id = $2", task.visibility.to_string(), task.id);
        self.context.change(update, event).await.map(drop)
    }

    /// The ids and sizes in bytes of the newest matching tasks that `scope` shows.
    pub async fn ids(
        self,
        scope: Scope<'_>,
        filter: &Filter,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<(Uuid, u64)>> {
        // An index has the order only within one state, so each state is queried separately, in one snapshot.
        let parts: Vec<&[State]> = match filter.states.is_empty() || !filter.labels.is_empty() {
            true => vec![&filter.states],
            false => filter.states.chunks(1).collect(),
        };

        let mut queries = Vec::from_iter(parts.into_iter().map(|states| {
            newest(scope, &Filter { states: states.to_vec(), ..filter.clone() }, before, limit)
        }));
        queries.extend(scope.owner.map(|_| newest_shared(scope, filter, before, limit)));
        let mut found = BTreeMap::new();
        for row in self.context.database.rows_in_snapshot(&queries).await? {
            found.insert(id(&row)?, row.amount("bytes")?);
        }
        Ok(found.into_iter().rev().take(limit as usize).collect())
    }

    /// This node's unfinished tasks, oldest first.
    pub async fn unfinished(self) -> Result<Vec<Unfinished>> {
        if self.context.is_shared() {
            return PlacementRepository { context: self.context }.tasks_here(None).await;
        }
        let query = sql!(
            "SELECT record, plan, cancel_requested, 1 AS is_seated, 0 AS is_forsaken FROM tasks \
             WHERE state IN ('queued', 'running') AND node = $1 ORDER BY id",
            &self.context.node,
        );
        self.context.database.all(&query, unfinished).await
    }

    pub async fn made_with(self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>> {
        idempotency::find(&self.context.database, "SELECT id, request_sha256 FROM tasks", scope, key).await
    }
}
