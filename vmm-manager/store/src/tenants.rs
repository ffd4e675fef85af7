//! Tenant rows, and the counter that tells a daemon when a tenant, a key or a secret has changed.

use std::collections::BTreeSet;

use embercell_types::tenancy::{Tenant, TenantSettings};
use jiff::Timestamp;

use crate::audit::Event;
use crate::database::Transaction;
use crate::sql::{Row, Sql, sql};
use crate::{Result, Store, StoreError};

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

impl Store {
    pub(super) async fn begin_access_change(&self) -> Result<Transaction> {
        let mut transaction = self.database.begin().await?;
        transaction.run(&sql!("UPDATE access_changes SET count = count + 1")).await?;
        Ok(transaction)
    }

    /// As [`Self::change`], for a change that a running daemon must notice.
    pub(super) async fn change_access(&self, change: &Sql, event: Event) -> Result<bool> {
        self.commit_if_changed(self.begin_access_change().await?, change, event).await
    }
}

#[derive(Debug, PartialEq)]
pub enum Changed {
    Tenants(BTreeSet<String>),
    /// It is not known whose they were.
    All,
}

#[derive(Clone, Copy)]
pub struct TenantRepository<'a>(pub(crate) &'a Store);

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
        self.0.change(&insert, event).await
    }

    /// Returns false, and changes nothing, if the settings are no longer `old`.
    pub async fn update(
        self,
        name: &str,
        old: &TenantSettings,
        new: &TenantSettings,
        event: Event,
    ) -> Result<bool> {
        // It holds the counter's row, so no other change comes between the comparison and this one.
        let mut transaction = self.0.begin_access_change().await?;
        let found = transaction.rows(&sql!("SELECT settings FROM tenants WHERE name = $1", name)).await?;
        if found.first().map(settings).transpose()?.as_ref() != Some(old) {
            return Ok(false);
        }
        let update =
            sql!("UPDATE tenants SET settings = $1 WHERE name = $2", serde_json::to_string(new)?, name);
        self.0.commit_if_changed(transaction, &update, event).await
    }

    /// Its keys and secrets go with it. Returns false, and deletes nothing, if it has anything else.
    pub async fn delete(self, name: &str, event: Event) -> Result<bool> {
        match self.0.change_access(&sql!("DELETE FROM tenants WHERE name = $1", name), event).await {
            Err(StoreError::Database(sqlx::Error::Database(error))) if error.is_foreign_key_violation() => {
                Ok(false)
            }
            deleted => deleted.map(|_| true),
        }
    }

    pub async fn get(self, name: &str) -> Result<Option<Tenant>> {
        Ok(self.0.tenants().list(Some(name), None, 1).await?.pop())
    }

    /// Cheaper than [`Self::tenant`], which also adds up all that the tenant stores.
    pub async fn settings(self, name: &str) -> Result<Option<TenantSettings>> {
        self.0.database.first(&sql!("SELECT settings FROM tenants WHERE name = $1", name), settings).await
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
        self.0
            .database
            .all(query.bind_some(" AND name = ", only).bind(" ORDER BY name LIMIT ", limit), tenant)
            .await
    }

    /// The number of changes to keys, tenants and secrets so far, and whose they were since there were `seen`.
    pub async fn changes_since(self, seen: u64) -> Result<(u64, Changed)> {
        let count = self.0.database.amount(&sql!("SELECT count AS amount FROM access_changes")).await?;
        Ok((count, if count == seen { Changed::Tenants(BTreeSet::new()) } else { Changed::All }))
    }
}
