//! Key rows. Only a hash of each secret is kept.

use embercell_policy::{Caller, Scope};
use embercell_types::tenancy::{Key, Role};
use jiff::Timestamp;
use uuid::Uuid;

use crate::access_changes;
use crate::audit::Event;
use crate::conditions::within;
use crate::context::Context;
use crate::error::Result;
use crate::sql::{Row, sql};

const SELECT: &str = "SELECT id, tenant, owner, role, tier_floor, created_at, expires_at, revoked_at, \
                      (SELECT settings FROM tenants WHERE name = tenant) AS settings FROM api_keys";

fn key(row: &Row) -> Result<Key> {
    Ok(Key {
        id: row.parsed("id")?,
        tenant: row.get("tenant")?,
        owner: row.get("owner")?,
        role: row.parsed("role")?,
        tier_floor: row.parsed("tier_floor")?,
        created_at: row.time("created_at")?.unwrap_or_default(),
        expires_at: row.time("expires_at")?,
        revoked_at: row.time("revoked_at")?,
    })
}

#[derive(Clone, Copy)]
pub struct KeyRepository<'a> {
    pub(crate) context: &'a Context,
}

impl KeyRepository<'_> {
    pub async fn insert(self, key: &Key, secret_sha256: &str, event: Event) -> Result<()> {
        let insert = sql!(
            "INSERT INTO api_keys (id, tenant, owner, role, tier_floor, secret_sha256, created_at, expires_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
            key.id,
            &key.tenant,
            &key.owner,
            key.role.to_string(),
            key.tier_floor.to_string(),
            secret_sha256,
            key.created_at,
            key.expires_at,
        );
        self.context.change(insert, event).await.map(drop)
    }

    /// Whether the key is still valid is for the caller to judge.
    pub async fn caller_with(self, secret_sha256: &str) -> Result<Option<Caller>> {
        let caller = |row: &Row| Ok(Caller::new(key(row)?, row.json("settings")?));
        self.context.database.first(sql!(SELECT).bind(" WHERE secret_sha256 = ", secret_sha256), caller).await
    }

    pub async fn get(self, id: Uuid) -> Result<Option<Key>> {
        self.context.database.first(sql!(SELECT).bind(" WHERE id = ", id), key).await
    }

    /// Newest first.
    pub async fn list(
        self,
        scope: Scope<'_>,
        with_operators: bool,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Key>> {
        let mut query = within(SELECT, scope);
        query.bind_some(" AND role <> ", (!with_operators).then(|| Role::Operator.to_string()));
        self.context
            .database
            .all(query.bind_some(" AND id < ", before).bind(" ORDER BY id DESC LIMIT ", limit), key)
            .await
    }

    pub async fn revoke(self, id: Uuid, now: Timestamp, event: Event) -> Result<()> {
        let Some(key) = self.get(id).await? else { return Ok(()) };
        let revoke =
            sql!("UPDATE api_keys SET revoked_at = $1 WHERE id = $2 AND revoked_at IS NULL", now, id);
        let transaction = access_changes::begin(&self.context.database, &key.tenant).await?;
        transaction.commit_if_changed(revoke, vec![self.context.audit(event)]).await.map(drop)
    }
}
