//! Tenant rows.

use embercell_types::tenancy::{Tenant, TenantSettings};
use jiff::Timestamp;

use crate::access_changes::{self, Changed};
use crate::audit::Event;
use crate::context::Context;
use crate::error::{Result, StoreError};
use crate::sql::{Row, sql};

fn tenant(row: &Row) -> Result<Tenant> {
    Ok(Tenant {
        name: row.get("name")?,
        created_at: row.time("created_at")?.unwrap_or_default(),
        settings: settings(row)?,
        stored_bytes: row.amount("stored_bytes")?,
    })
}

fn settings(row: &Row) -> Result<TenantSettings> {
    row.json("settings")
}

#[derive(Clone, Copy)]
pub struct TenantRepository<'a> {
    pub(crate) context: &'a Context,
}

impl TenantRepository<'_> {
    /// Returns false if the name is taken.
    pub async fn insert(
        self,
        name: &str,
        settings: &TenantSettings,
        now: Timestamp,
        event: Event,
    ) -> Result<bool> {
        let insert = sql!(
            "INSERT INTO tenants (name, settings, created_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            name,
            serde_json::to_string(settings)?,
            now,
        );
        self.context.change(insert, event).await
    }

    /// Returns false, and changes nothing, if the settings are no longer `old`.
    pub async fn update(
        self,
        name: &str,
        old: &TenantSettings,
        new: &TenantSettings,
        event: Event,
    ) -> Result<bool> {
        // The transaction holds the counter's row, so no other change comes between the comparison and this one.
        let mut transaction = access_changes::begin(&self.context.database, name).await?;
        let found = transaction.rows(&sql!("SELECT settings FROM tenants WHERE name = $1", name)).await?;
        if found.first().map(settings).transpose()?.as_ref() != Some(old) {
            return transaction.roll_back(false).await;
        }
        let update =
            sql!("UPDATE tenants SET settings = $1 WHERE name = $2", serde_json::to_string(new)?, name);
        transaction.commit_if_changed(update, vec![self.context.audit(event)]).await
    }

    /// Deletes a tenant with its keys and secrets. Returns false, and deletes nothing, if it has other records.
    pub async fn delete(self, name: &str, event: Event) -> Result<bool> {
        let transaction = access_changes::begin(&self.context.database, name).await?;
        let delete = sql!("DELETE FROM tenants WHERE name = $1", name);
        match transaction.commit_if_changed(delete, vec![self.context.audit(event)]).await {
            Err(StoreError::Database(sqlx::Error::Database(error))) if error.is_foreign_key_violation() => {
                Ok(false)
            }
            deleted => deleted.map(|_| true),
        }
    }

    pub async fn get(self, name: &str) -> Result<Option<Tenant>> {
        Ok(self.list(Some(name), None, 1).await?.pop())
    }

    /// Cheaper than [`Self::get`], which also adds up all that the tenant stores.
    pub async fn settings(self, name: &str) -> Result<Option<TenantSettings>> {
        self.context
            .database
            .first(&sql!("SELECT settings FROM tenants WHERE name = $1", name), settings)
            .await
    }

    /// In order of name.
    pub async fn list(self, only: Option<&str>, after: Option<&str>, limit: u32) -> Result<Vec<Tenant>> {
        let mut query = sql!(
            "SELECT name, settings, created_at, \
             CAST(task_bytes + (SELECT COALESCE(SUM(size_bytes), 0) FROM uploads WHERE tenant = name) \
             + (SELECT COALESCE(SUM(stored_bytes), 0) FROM sandboxes WHERE tenant = tenants.name) \
             + (SELECT COALESCE(SUM(stored_bytes), 0) FROM snapshots WHERE tenant = tenants.name) \
             + (SELECT COALESCE(SUM(bytes), 0) FROM (SELECT MAX(stored_bytes) AS bytes FROM images \
             WHERE tenant = tenants.name GROUP BY digest) AS each_image) AS BIGINT) AS stored_bytes \
             FROM tenants WHERE name > $1",
            after.unwrap_or(""),
        );
        self.context
            .database
            .all(query.bind_some(" AND name = ", only).bind(" ORDER BY name LIMIT ", limit), tenant)
            .await
    }

    /// Returns the number of changes so far, and the tenants affected since that number was `seen`. Updating or
    /// deleting a tenant, revoking a key and any write to a secret count. Adding a tenant or a key does not.
    pub async fn changes_since(self, seen: u64) -> Result<(u64, Changed)> {
        access_changes::since(&self.context.database, seen).await
    }
}
