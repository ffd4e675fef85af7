//! Secret rows. A value arrives here sealed.

use sqlx::sqlite::SqliteRow;
use sqlx::{QueryBuilder, Row};

use super::{Result, Store, time};
use crate::audit::Event;
use crate::tenancy::Secret;

fn secret(row: &SqliteRow) -> Result<Secret> {
    Ok(Secret {
        name: row.try_get("name")?,
        tenant: row.try_get("tenant")?,
        owner: row.try_get("owner")?,
        hosts: serde_json::from_str(row.try_get("hosts")?)?,
        header: row.try_get("header")?,
        created_at: time(row, "created_at")?.unwrap_or_default(),
        updated_at: time(row, "updated_at")?.unwrap_or_default(),
    })
}

impl Store {
    /// Returns false, and changes nothing, if the name is taken.
    pub async fn insert_secret(&self, secret: &Secret, sealed: &str, event: Event) -> Result<bool> {
        let statement = "INSERT INTO secrets (tenant, name, owner, hosts, header, sealed, created_at, updated_at) \
                         VALUES ($1, $2, $3, $4, $5, $6, $7, $7) ON CONFLICT DO NOTHING";
        self.write_secret(statement, secret, sealed, event).await
    }

    /// Returns false if there is no such secret.
    pub async fn update_secret(&self, secret: &Secret, sealed: &str, event: Event) -> Result<bool> {
        let statement = "UPDATE secrets SET owner = $3, hosts = $4, header = $5, sealed = $6, updated_at = $7 \
                         WHERE tenant = $1 AND name = $2";
        self.write_secret(statement, secret, sealed, event).await
    }

    async fn write_secret(
        &self,
        statement: &'static str,
        secret: &Secret,
        sealed: &str,
        event: Event,
    ) -> Result<bool> {
        let (hosts, mut query) = (serde_json::to_string(&secret.hosts)?, sqlx::query(statement));
        for text in [secret.tenant.as_str(), &secret.name, &secret.owner, &hosts, &secret.header, sealed] {
            query = query.bind(text);
        }
        let (query, mut transaction) =
            (query.bind(secret.updated_at.as_millisecond()), self.writer.begin().await?);
        let written = query.execute(&mut *transaction).await?;
        self.commit_access_change(transaction, written, event).await
    }

    /// With its sealed value.
    pub async fn secret(&self, tenant: &str, name: &str) -> Result<Option<(Secret, String)>> {
        let query =
            sqlx::query("SELECT * FROM secrets WHERE tenant = $1 AND name = $2").bind(tenant).bind(name);
        let row = query.fetch_optional(&self.readers).await?;
        row.map(|row| Ok((secret(&row)?, row.try_get("sealed")?))).transpose()
    }

    /// In order of tenant and name.
    pub async fn secrets(
        &self,
        tenant: Option<&str>,
        after: (&str, &str),
        limit: u32,
    ) -> Result<Vec<Secret>> {
        let mut query = QueryBuilder::new("SELECT * FROM secrets WHERE (tenant, name) > (");
        query.push_bind(after.0).push(", ").push_bind(after.1).push(")");
        if let Some(tenant) = tenant {
            query.push(" AND tenant = ").push_bind(tenant);
        }
        query.push(" ORDER BY tenant, name LIMIT ").push_bind(i64::from(limit));
        query.build().fetch_all(&self.readers).await?.iter().map(secret).collect()
    }

    pub async fn delete_secret(&self, tenant: &str, name: &str, event: Event) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        let query =
            sqlx::query("DELETE FROM secrets WHERE tenant = $1 AND name = $2").bind(tenant).bind(name);
        let deleted = query.execute(&mut *transaction).await?;
        self.commit_access_change(transaction, deleted, event).await.map(drop)
    }
}
