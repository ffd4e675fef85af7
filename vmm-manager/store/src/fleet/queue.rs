//! Takes tasks out of the fleet's queue. The cost depends on the number of lines, and not on their length.

use std::time::Duration;

use embercell_policy::fairness::{Claim, Head};
use embercell_types::tenancy::TenantSettings;
use uuid::Uuid;

use super::placements::{PLAN_FORMAT, reserved_resources};
use crate::context::Context;
use crate::error::Result;
use crate::sql::{Row, id, sql};
use crate::unfinished::{Unfinished, unfinished};

fn head(row: &Row) -> Result<Head> {
    Ok(Head {
        task: id(row)?,
        tenant: row.get("tenant")?,
        line: row.get("line")?,
        shape: row.json("shape")?,
        reserved_for: Duration::from_millis(row.amount("reserved_ms")?),
        quotas: row.json::<TenantSettings>("settings")?.quotas,
        held: reserved_resources(row)?,
        last_served: row.amount("last_served")?,
    })
}

#[derive(Clone, Copy)]
pub struct QueueRepository<'a> {
    pub(crate) context: &'a Context,
}

impl QueueRepository<'_> {
    /// The oldest task of each line. The query skips through the index from one line to the next.
    pub async fn heads(self) -> Result<Vec<Head>> {
        let query = sql!(
            "WITH RECURSIVE heads AS ( \
               (SELECT id, tenant, line, shape, format, cold_after FROM places WHERE node IS NULL ORDER BY line, id LIMIT 1) \
               UNION ALL SELECT next.id, next.tenant, next.line, next.shape, next.format, next.cold_after FROM heads, \
               LATERAL (SELECT id, tenant, line, shape, format, cold_after FROM places \
                        WHERE node IS NULL AND line > heads.line ORDER BY line, id LIMIT 1) AS next) \
             SELECT id, heads.tenant, line, shape, cold_after - now_ms() AS reserved_ms, seats, cpus, memory_mib, \
             last_served, (SELECT settings FROM tenants WHERE name = heads.tenant) AS settings FROM heads, \
             LATERAL (SELECT seats, cpus, memory_mib, last_served FROM holdings WHERE tenant = heads.tenant LIMIT 1) AS held \
             WHERE format <= $1",
            PLAN_FORMAT,
        );
        self.context.database.all(&query, head).await
    }

    /// Takes the first `most` tasks of a line that no other node is taking, or as many as the tenant's quotas allow,
    /// and returns them oldest first. It is tried once: if the reply is lost, the tasks are found among this node's
    /// placements.
    ///
    /// If all the tasks can move, the commit does not wait for the disk, because the tenant's usage row is locked
    /// until then. A claim that a crash undoes is fenced off before its command starts.
    pub async fn claim(self, Claim { line, allowed, is_warm, most }: Claim<'_>) -> Result<Vec<Unfinished>> {
        // With `line = $2`, the planner would be free to go through all lines in order of id.
        let mut claim = sql!(
            "WITH chosen AS (SELECT places.id, places.tenant, cpus, memory_mib, is_movable FROM places, \
             LATERAL (SELECT 1 FROM tasks WHERE tasks.id = places.id FOR NO KEY UPDATE SKIP LOCKED) AS task \
             WHERE places.node IS NULL AND line >= $2 AND line <= $2 AND ($3 = 1 OR cold_after <= now_ms()) AND ",
            &self.context.node,
            line,
            is_warm,
            allowed.tasks,
            allowed.cpus,
            allowed.memory_mib,
        );
        // With a parameter for the limit, PostgreSQL would plan the statement anew for each claim from a long queue.
        self.context
            .push_lease(&mut claim)
            .push(" AND is_drained = 0) ORDER BY line, places.id LIMIT ")
            .push_number(most);
        // The tasks of a line have one tenant and one size. `granted` locks the usage row, so it counts from the
        // row's latest version.
        claim.push(
            " FOR NO KEY UPDATE OF places SKIP LOCKED), \
             wanted AS (SELECT array_agg(id ORDER BY id) AS ids, MIN(tenant) AS tenant, MAX(cpus) AS cpus, \
               MAX(memory_mib) AS memory_mib, MIN(is_movable) AS is_movable FROM chosen), \
             granted AS (SELECT LEAST(cardinality(ids), $4 - seats, ($5 - holdings.cpus) / NULLIF(wanted.cpus, 0), \
               ($6 - holdings.memory_mib) / NULLIF(wanted.memory_mib, 0)) AS tasks FROM wanted, holdings \
               WHERE holdings.tenant = wanted.tenant FOR NO KEY UPDATE OF holdings), \
             reserved AS (UPDATE holdings SET seats = seats + tasks, cpus = holdings.cpus + tasks * wanted.cpus, \
               memory_mib = holdings.memory_mib + tasks * wanted.memory_mib, waiting = waiting - tasks, \
               last_served = nextval('turns') FROM wanted, granted WHERE holdings.tenant = wanted.tenant AND tasks > 0 \
               RETURNING ids[1:tasks] AS ids), \
             placed AS (UPDATE places SET node = $1, is_seated = 1 WHERE id = ANY (CAST((SELECT ids FROM reserved) AS TEXT[])) \
               RETURNING id, origin, is_seated, is_forsaken) \
             UPDATE tasks SET node = $1 FROM placed \
             WHERE tasks.id = ANY (CAST((SELECT ids FROM reserved) AS TEXT[])) AND tasks.id = placed.id \
             RETURNING record, plan, cancel_requested, is_seated, is_forsaken, pg_notify(origin, tasks.id), \
             CASE WHEN (SELECT is_movable FROM wanted) = 1 THEN set_config('synchronous_commit', 'off', true) END",
        );
        let rows = self.context.server()?.once(&claim).await?;
        let mut claimed = rows.iter().map(unfinished).collect::<Result<Vec<_>>>()?;
        claimed.sort_unstable_by_key(|row| row.task.id);
        Ok(claimed)
    }

    /// Assigns a queued task to this node without reserving quota, so that the node can end it.
    pub async fn pin_here(self, task: Uuid) -> Result<()> {
        let mut pin = sql!(
            "WITH taken AS (UPDATE tasks SET node = $2 WHERE id = $1 AND node = '' AND ",
            task,
            &self.context.node
        );
        self.context.push_lease(&mut pin).push(
            ") RETURNING id) UPDATE places SET node = $2 WHERE id = (SELECT id FROM taken) RETURNING pg_notify(origin, id)",
        );
        self.context.database.write(&pin).await.map(drop)
    }

    /// The tasks that are marked as cancelled: those in the queue if `is_queued`, and otherwise this node's.
    pub async fn to_cancel(self, is_queued: bool, limit: u32) -> Result<Vec<Uuid>> {
        let query = sql!(
            "SELECT id FROM tasks WHERE cancel_requested = 1 AND ended_at IS NULL AND node = $1 \
             AND (SELECT format FROM places WHERE places.id = tasks.id) <= $3 LIMIT $2",
            if is_queued { "" } else { &self.context.node },
            limit,
            PLAN_FORMAT,
        );
        self.context.database.all(&query, id).await
    }
}
