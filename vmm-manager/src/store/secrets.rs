//! Secret rows. A value arrives here sealed.

use super::sql::{Row, sql};
use super::{Result, Store};
use crate::audit::Event;
use crate::tenancy::Secret;

const SELECT: &str = "SELECT name, tenant, owner, hosts, header, sealed, created_at, updated_at FROM secrets";

fn secret(row: &Row) -> Result<Secret> {
    Ok(Secret {
        name: row.get("name")?,
        tenant: row.get("tenant")?,
        owner: row.get("owner")?,
        hosts: row.json("hosts")?,
        header: row.get("header")?,
        created_at: row.time("created_at")?.unwrap_or_default(),
        updated_at: row.time("updated_at")?.unwrap_or_default(),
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
        let Secret { tenant, name, owner, hosts, header, updated_at, .. } = secret;
        let write =
            sql!(statement, tenant, name, owner, serde_json::to_string(hosts)?, header, sealed, *updated_at);
        self.change_access(&write, event).await
    }

    /// With its sealed value.
    pub async fn secret(&self, tenant: &str, name: &str) -> Result<Option<(Secret, String)>> {
        let mut query = sql!(SELECT);
        query.bind(" WHERE tenant = ", tenant).bind(" AND name = ", name);
        self.database.first(&query, |row| Ok((secret(row)?, row.get("sealed")?))).await
    }

    /// In order of tenant and name.
    pub async fn secrets(
        &self,
        tenant: Option<&str>,
        after: (&str, &str),
        limit: u32,
    ) -> Result<Vec<Secret>> {
        let mut query = sql!(SELECT, after.0, after.1);
        query.push(" WHERE (tenant, name) > ($1, $2)").bind_some(" AND tenant = ", tenant);
        self.database.all(query.bind(" ORDER BY tenant, name LIMIT ", limit), secret).await
    }

    pub async fn delete_secret(&self, tenant: &str, name: &str, event: Event) -> Result<()> {
        let delete = sql!("DELETE FROM secrets WHERE tenant = $1 AND name = $2", tenant, name);
        self.change_access(&delete, event).await.map(drop)
    }
}
