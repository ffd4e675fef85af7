//! Tenant rows, and the counter that tells a daemon when a tenant, a key or a secret has changed.

use jiff::Timestamp;
use sqlx::sqlite::{SqliteQueryResult, SqliteRow};
use sqlx::{QueryBuilder, Row, Sqlite, Transaction};

use super::{Result, Store, time};
use crate::audit::Event;
use crate::tenancy::{Tenant, TenantSettings};

fn tenant(row: &SqliteRow) -> Result<Tenant> {
    Ok(Tenant {
        name: row.try_get("name")?,
        created_at: time(row, "created_at")?.unwrap_or_default(),
        settings: serde_json::from_str(row.try_get("settings")?)?,
        stored_bytes: row.try_get::<i64, _>("stored_bytes")?.cast_unsigned(),
    })
}

impl Store {
    /// Returns false if the name is taken.
    pub async fn insert_tenant(
        &self,
        name: &str,
        settings: &TenantSettings,
        now: Timestamp,
        event: Event,
    ) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        let inserted = sqlx::query(
            "INSERT INTO tenants (name, settings, created_at) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        )
        .bind(name)
        .bind(serde_json::to_string(settings)?)
        .bind(now.as_millisecond())
        .execute(&mut *transaction)
        .await?;
        self.commit_if_changed(transaction, inserted, event).await
    }

    /// Returns false, and changes nothing, if the settings are no longer `old`.
    pub async fn update_tenant(
        &self,
        name: &str,
        old: &TenantSettings,
        new: &TenantSettings,
        event: Event,
    ) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        // A write first, so that the row is locked before it is compared.
        let found = sqlx::query_scalar("UPDATE tenants SET name = name WHERE name = $1 RETURNING settings");
        let found: Vec<String> = found.bind(name).fetch_all(&mut *transaction).await?;
        if found.first().map(|found| serde_json::from_str(found)).transpose()?.as_ref() != Some(old) {
            return Ok(false);
        }
        let updated = sqlx::query("UPDATE tenants SET settings = $1 WHERE name = $2")
            .bind(serde_json::to_string(new)?)
            .bind(name)
            .execute(&mut *transaction)
            .await?;
        self.commit_access_change(transaction, updated, event).await
    }

    /// Its keys and secrets go with it. Returns false, and deletes nothing, if it has anything else.
    pub async fn delete_tenant(&self, name: &str, event: Event) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        let deleted = match sqlx::query("DELETE FROM tenants WHERE name = $1")
            .bind(name)
            .execute(&mut *transaction)
            .await
        {
            Err(sqlx::Error::Database(error)) if error.is_foreign_key_violation() => return Ok(false),
            deleted => deleted?,
        };
        self.commit_access_change(transaction, deleted, event).await.map(|_| true)
    }

    pub async fn tenant(&self, name: &str) -> Result<Option<Tenant>> {
        Ok(self.tenants(Some(name), None, 1).await?.pop())
    }

    /// Cheaper than [`Self::tenant`], which also adds up all that the tenant stores.
    pub async fn tenant_settings(&self, name: &str) -> Result<Option<TenantSettings>> {
        let query = sqlx::query_scalar("SELECT settings FROM tenants WHERE name = $1").bind(name);
        let settings: Option<String> = query.fetch_optional(&self.readers).await?;
        Ok(settings.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// In order of name.
    pub async fn tenants(&self, only: Option<&str>, after: Option<&str>, limit: u32) -> Result<Vec<Tenant>> {
        let mut query = QueryBuilder::new(
            "SELECT name, settings, created_at, \
             task_bytes + (SELECT COALESCE(SUM(size_bytes), 0) FROM uploads WHERE tenant = name) \
             + (SELECT COALESCE(SUM(stored_bytes), 0) FROM sandboxes WHERE tenant = tenants.name) \
             + (SELECT COALESCE(SUM(stored_bytes), 0) FROM snapshots WHERE tenant = tenants.name) \
             + (SELECT COALESCE(SUM(bytes), 0) FROM (SELECT MAX(stored_bytes) AS bytes FROM images \
             WHERE tenant = tenants.name GROUP BY digest) AS each_image) AS stored_bytes \
             FROM tenants WHERE name > ",
        );
        query.push_bind(after.unwrap_or(""));
        if let Some(name) = only {
            query.push(" AND name = ").push_bind(name);
        }
        query.push(" ORDER BY name LIMIT ").push_bind(i64::from(limit));
        query.build().fetch_all(&self.readers).await?.iter().map(tenant).collect()
    }

    /// As [`Self::commit_if_changed`], for a change that a running daemon must notice.
    pub(super) async fn commit_access_change(
        &self,
        mut transaction: Transaction<'_, Sqlite>,
        change: SqliteQueryResult,
        event: Event,
    ) -> Result<bool> {
        sqlx::query("UPDATE access_changes SET count = count + 1").execute(&mut *transaction).await?;
        self.commit_if_changed(transaction, change, event).await
    }

    pub async fn access_changes(&self) -> Result<i64> {
        Ok(sqlx::query_scalar("SELECT count FROM access_changes").fetch_one(&self.readers).await?)
    }
}
