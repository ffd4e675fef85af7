//! Small facts that all nodes share: settings, which node runs a periodic job, tenants' rates and connections' counts.

use std::time::Duration;

use crate::context::Context;
use crate::error::Result;
use crate::sql::sql;

#[derive(Clone, Copy)]
pub struct SettingRepository<'a> {
    pub(crate) context: &'a Context,
}

impl SettingRepository<'_> {
    pub async fn get(self, name: &str) -> Result<Option<String>> {
        self.context
            .database
            .first(&sql!("SELECT value FROM fleet_settings WHERE name = $1", name), |row| row.get("value"))
            .await
    }

    /// Returns the stored value, which is the first that any node proposed.
    pub async fn get_or_insert(self, name: &str, proposed: &str) -> Result<String> {
        let insert =
            sql!("INSERT INTO fleet_settings VALUES ($1, $2) ON CONFLICT DO NOTHING", name, proposed);
        self.context.database.write(&insert).await?;
        Ok(self.get(name).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Returns true to only one node in each `period`, which then runs the periodic job `name`.
    pub async fn claim_periodic_job(self, name: &str, period: Duration) -> Result<bool> {
        let take = sql!(
            "INSERT INTO fleet_settings VALUES ($1, CAST(now_ms() + $2 AS TEXT)) ON CONFLICT (name) DO UPDATE \
             SET value = excluded.value WHERE CAST(fleet_settings.value AS BIGINT) <= now_ms() RETURNING name",
            name,
            period.as_millis() as u64,
        );
        Ok(!self.context.database.write(&take).await?.is_empty())
    }

    /// A node looks a count up for about as long as its lease, which is an hour at most.
    pub async fn forget_old_commit_counts(self) -> Result<()> {
        let delete = sql!("DELETE FROM commit_counts WHERE used_at < now_ms() - 24 * 3600 * 1000");
        self.context.database.write(&delete).await.map(drop)
    }

    /// Returns false if the tenant would be more than `burst` ahead of its rate, with a request that takes `cost`.
    pub async fn spend_rate(self, tenant: &str, cost: Duration, burst: Duration) -> Result<bool> {
        let spend = sql!(
            "INSERT INTO rates VALUES ($1, 1000 * now_ms() + $2) ON CONFLICT (tenant) DO UPDATE \
             SET used_until = GREATEST(rates.used_until + $2, excluded.used_until) \
             WHERE rates.used_until + $2 <= 1000 * now_ms() + $3 RETURNING tenant",
            tenant,
            cost.as_micros() as u64,
            burst.as_micros() as u64,
        );
        Ok(!self.context.database.write(&spend).await?.is_empty())
    }
}
