//! Usage rows: one for each tenant and hour. They outlast the tasks.

use jiff::Timestamp;
use sqlx::{Row, SqliteConnection};

use super::{Result, Store};
use crate::usage::{Consumption, hour_of};
use crate::util::now;

pub(super) async fn add(connection: &mut SqliteConnection, tenant: &str, used: &Consumption) -> Result<()> {
    let query = sqlx::query(
        "INSERT INTO usage VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) \
         ON CONFLICT (tenant, hour) DO UPDATE SET tasks = usage.tasks + $3, run_ms = usage.run_ms + $4, \
         cpu_ms = usage.cpu_ms + $5, reserved_memory_mib_ms = usage.reserved_memory_mib_ms + $6, \
         peak_memory_mib_ms = usage.peak_memory_mib_ms + $7, input_bytes = usage.input_bytes + $8, \
         output_bytes = usage.output_bytes + $9, artifact_bytes = usage.artifact_bytes + $10, \
         egress_sent_bytes = usage.egress_sent_bytes + $11, egress_received_bytes = usage.egress_received_bytes + $12",
    );
    let amounts = [
        used.tasks,
        used.run_ms,
        used.cpu_ms,
        used.reserved_memory_mib_ms,
        used.peak_memory_mib_ms,
        used.input_bytes,
        used.output_bytes,
        used.artifact_bytes,
        used.egress_sent_bytes,
        used.egress_received_bytes,
    ];
    let query = query.bind(tenant).bind(hour_of(now()).as_millisecond());
    let query = amounts.into_iter().fold(query, |query, amount| query.bind(amount.cast_signed()));
    Ok(query.execute(connection).await.map(drop)?)
}

impl Store {
    /// Of the hours that begin at or after `since`, and before `until`.
    pub async fn usage(
        &self,
        tenant: &str,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<Consumption> {
        let query = sqlx::query(
            "SELECT SUM(tasks), SUM(run_ms), SUM(cpu_ms), SUM(reserved_memory_mib_ms), SUM(peak_memory_mib_ms), \
             SUM(input_bytes), SUM(output_bytes), SUM(artifact_bytes), SUM(egress_sent_bytes), \
             SUM(egress_received_bytes) FROM usage WHERE tenant = $1 AND hour >= $2 AND hour < $3",
        );
        let [since, until] =
            [since.unwrap_or(Timestamp::MIN), until.unwrap_or(Timestamp::MAX)].map(Timestamp::as_millisecond);
        let row = query.bind(tenant).bind(since).bind(until).fetch_one(&self.readers).await?;
        let sum =
            |column: usize| row.try_get::<Option<i64>, _>(column).map(|sum| sum.unwrap_or(0).cast_unsigned());
        Ok(Consumption {
            tasks: sum(0)?,
            run_ms: sum(1)?,
            cpu_ms: sum(2)?,
            reserved_memory_mib_ms: sum(3)?,
            peak_memory_mib_ms: sum(4)?,
            input_bytes: sum(5)?,
            output_bytes: sum(6)?,
            artifact_bytes: sum(7)?,
            egress_sent_bytes: sum(8)?,
            egress_received_bytes: sum(9)?,
        })
    }
}
