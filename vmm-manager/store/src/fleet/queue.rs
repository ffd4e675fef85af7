//! Takes tasks out of the fleet's queue. The cost depends on the number of lines, and not on their length.

use std::time::Duration;

use embercell_policy::fairness::{Claim, Head};
use embercell_types::tenancy::TenantSettings;
use uuid::Uuid;

use super::places::{PLAN_FORMAT, held, push_reservation};
use crate::sql::{Row, id, sql};
use crate::tasks::unfinished;
use crate::{Result, Store, Unfinished};

fn head(row: &Row) -> Result<Head> {
    Ok(Head {
        task: id(row)?,
        tenant: row.get("tenant")?,
        line: row.get("line")?,
        shape: row.json("shape")?,
        reserved_for: Duration::from_millis(row.amount("reserved_ms")?),
        quotas: row.json::<TenantSettings>("settings")?.quotas,
        held: held(row)?,
        last_served: row.amount("last_served")?,
    })
}

#[derive(Clone, Copy)]
pub struct QueueRepository<'a>(pub(crate) &'a Store);

impl QueueRepository<'_> {
    /// It leaps through the index from each line to the next.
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
        self.0.database.all(&query, head).await
    }

    /// Seats the first task of a line that no other node is taking. One try: if its answer is lost, the task is
    /// found among this node's places.
    ///
    /// The commit does not wait for the disk, because the tenant's holdings are locked until then. A claim that a
    /// crash undoes is fenced off before its command starts.
    pub async fn claim(self, Claim { line, allowed, is_warm, .. }: Claim<'_>) -> Result<Vec<Unfinished>> {
        // With `line = $2`, the planner would be free to go through all lines in order of id.
        let mut claim = sql!(
            "WITH chosen AS (SELECT places.id, places.tenant, cpus, memory_mib, cold_after FROM places, \
             LATERAL (SELECT 1 FROM tasks WHERE tasks.id = places.id FOR NO KEY UPDATE SKIP LOCKED) AS task \
             WHERE places.node IS NULL AND line >= $2 AND line <= $2 AND ($3 = 1 OR cold_after <= now_ms()) AND ",
            &self.0.node,
            line,
            is_warm,
        );
        self.0.push_lease(&mut claim).push(
            " AND is_drained = 0) ORDER BY line, places.id LIMIT 1 FOR NO KEY UPDATE OF places SKIP LOCKED)",
        );
        push_reservation(&mut claim, allowed).push(
            ", placed AS (UPDATE places SET node = $1, is_seated = 1 WHERE id = (SELECT id FROM seated) \
             RETURNING id, origin, is_seated, is_forsaken, is_movable) \
             UPDATE tasks SET node = $1 FROM placed WHERE tasks.id = (SELECT id FROM placed) \
             RETURNING record, plan, cancel_requested, is_seated, is_forsaken, pg_notify(origin, tasks.id), \
             CASE WHEN is_movable = 1 THEN set_config('synchronous_commit', 'off', true) END",
        );
        self.0.server()?.once(&claim).await?.iter().map(unfinished).collect()
    }

    /// Makes a queued task this node's without a seat, for it to end.
    pub async fn pin_here(self, task: Uuid) -> Result<()> {
        let mut pin = sql!(
            "WITH taken AS (UPDATE tasks SET node = $2 WHERE id = $1 AND node = '' AND ",
            task,
            &self.0.node
        );
        self.0.push_lease(&mut pin).push(
            ") RETURNING id) UPDATE places SET node = $2 WHERE id = (SELECT id FROM taken) RETURNING pg_notify(origin, id)",
        );
        self.0.database.write(&pin).await.map(drop)
    }

    /// This node's tasks that are to be cancelled, or else those in the queue.
    pub async fn to_cancel(self, is_queued: bool, limit: u32) -> Result<Vec<Uuid>> {
        let query = sql!(
            "SELECT id FROM tasks WHERE cancel_requested = 1 AND ended_at IS NULL AND node = $1 \
             AND (SELECT format FROM places WHERE places.id = tasks.id) <= $3 LIMIT $2",
            if is_queued { "" } else { &self.0.node },
            limit,
            PLAN_FORMAT,
        );
        self.0.database.all(&query, id).await
    }
}
