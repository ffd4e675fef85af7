//! Key rows. Only a hash of each secret is kept.

use jiff::Timestamp;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;
use uuid::Uuid;

use super::conditions::within;
use super::{Result, Store, parsed, time};
use crate::audit::Event;
use crate::policy::{Caller, Scope};
use crate::tenancy::{Key, Role};

fn key(row: &SqliteRow) -> Result<Key> {
    Ok(Key {
        id: parsed(row, "id")?,
        tenant: row.try_get("tenant")?,
        owner: row.try_get("owner")?,
        role: parsed(row, "role")?,
        tier_floor: parsed(row, "tier_floor")?,
        created_at: time(row, "created_at")?.unwrap_or_default(),
        expires_at: time(row, "expires_at")?,
        revoked_at: time(row, "revoked_at")?,
    })
}

impl Store {
    pub async fn insert_key(&self, key: &Key, secret_sha256: &str, event: Event) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        sqlx::query(
            "INSERT INTO api_keys (id, tenant, owner, role, tier_floor, secret_sha256, created_at, expires_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
        )
        .bind(key.id.to_string())
        .bind(&key.tenant)
        .bind(&key.owner)
        .bind(key.role.to_string())
        .bind(key.tier_floor.to_string())
        .bind(secret_sha256)
        .bind(key.created_at.as_millisecond())
        .bind(key.expires_at.map(Timestamp::as_millisecond))
        .execute(&mut *transaction).await?;
        self.commit_with(transaction, event).await
    }

    /// Whether the key is still valid is for the caller to judge.
    pub async fn caller_with(&self, secret_sha256: &str) -> Result<Option<Caller>> {
        let row = sqlx::query(
            "SELECT api_keys.*, settings FROM api_keys JOIN tenants ON name = tenant WHERE secret_sha256 = $1",
        );
        let row = row.bind(secret_sha256).fetch_optional(&self.readers).await?;
        row.map(|row| {
            Ok(Caller { key: key(&row)?, settings: serde_json::from_str(row.try_get("settings")?)? })
        })
        .transpose()
    }

    pub async fn key(&self, id: Uuid) -> Result<Option<Key>> {
        let row = sqlx::query("SELECT * FROM api_keys WHERE id = $1").bind(id.to_string());
        row.fetch_optional(&self.readers).await?.as_ref().map(key).transpose()
    }

    /// Newest first.
    pub async fn keys(
        &self,
        scope: Scope<'_>,
        with_operators: bool,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Key>> {
        let mut query = within("SELECT * FROM api_keys", scope);
        if !with_operators {
            query.push(" AND role <> ").push_bind(Role::Operator.to_string());
        }
        if let Some(before) = before {
            query.push(" AND id < ").push_bind(before.to_string());
        }
        query.push(" ORDER BY id DESC LIMIT ").push_bind(i64::from(limit));
        query.build().fetch_all(&self.readers).await?.iter().map(key).collect()
    }

    pub async fn revoke_key(&self, id: Uuid, now: Timestamp, event: Event) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        let revoked = sqlx::query("UPDATE api_keys SET revoked_at = $1 WHERE id = $2 AND revoked_at IS NULL")
            .bind(now.as_millisecond())
            .bind(id.to_string())
            .execute(&mut *transaction)
            .await?;
        self.commit_access_change(transaction, revoked, event).await.map(drop)
    }
}
