//! Upload rows.

use sqlx::sqlite::SqliteRow;
use sqlx::{QueryBuilder, Row, Sqlite};
use uuid::Uuid;

use super::conditions::{push_scope, within};
use super::{Result, Store, parsed, time};
use crate::policy::Scope;
use crate::record::Upload;
use crate::util::now;

fn upload(row: &SqliteRow) -> Result<Upload> {
    Ok(Upload {
        id: parsed(row, "id")?,
        tenant: row.try_get("tenant")?,
        owner: row.try_get("owner")?,
        size_bytes: row.try_get::<i64, _>("size_bytes")?.cast_unsigned(),
        sha256: row.try_get("sha256")?,
        expires_at: time(row, "expires_at")?.unwrap_or_default(),
    })
}

fn unexpired(scope: Scope<'_>) -> QueryBuilder<Sqlite> {
    let mut query = QueryBuilder::new("SELECT * FROM uploads WHERE expires_at > ");
    query.push_bind(now().as_millisecond());
    push_scope(&mut query, scope);
    query
}

impl Store {
    /// Returns the upload that now stands: the earlier one, if the idempotency key is taken.
    pub async fn insert_upload(&self, new: &Upload, idempotency_key: Option<&str>) -> Result<Upload> {
        let row = sqlx::query(
            "INSERT INTO uploads (id, tenant, owner, node, idempotency_key, size_bytes, sha256, expires_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
             ON CONFLICT (tenant, owner, idempotency_key) WHERE idempotency_key IS NOT NULL \
             DO UPDATE SET expires_at = excluded.expires_at RETURNING *",
        )
        .bind(new.id.to_string())
        .bind(&new.tenant)
        .bind(&new.owner)
        .bind(&self.node)
        .bind(idempotency_key)
        .bind(new.size_bytes.cast_signed())
        .bind(&new.sha256)
        .bind(new.expires_at.as_millisecond())
        .fetch_all(&self.writer)
        .await?
        .pop()
        .ok_or(sqlx::Error::RowNotFound)?;
        upload(&row)
    }

    pub async fn upload(&self, scope: Scope<'_>, id: Uuid) -> Result<Option<Upload>> {
        let mut query = unexpired(scope);
        query.push(" AND id = ").push_bind(id.to_string());
        query.build().fetch_optional(&self.readers).await?.as_ref().map(upload).transpose()
    }

    /// Newest first.
    pub async fn uploads(&self, scope: Scope<'_>, before: Option<Uuid>, limit: u32) -> Result<Vec<Upload>> {
        let mut query = unexpired(scope);
        if let Some(before) = before {
            query.push(" AND id < ").push_bind(before.to_string());
        }
        query.push(" ORDER BY id DESC LIMIT ").push_bind(i64::from(limit));
        query.build().fetch_all(&self.readers).await?.iter().map(upload).collect()
    }

    pub async fn upload_made_with(&self, scope: Scope<'_>, idempotency_key: &str) -> Result<Option<Upload>> {
        let mut query = unexpired(scope);
        query.push(" AND idempotency_key = ").push_bind(idempotency_key);
        query.build().fetch_optional(&self.readers).await?.as_ref().map(upload).transpose()
    }

    pub async fn delete_upload(&self, id: Uuid) -> Result<()> {
        sqlx::query("DELETE FROM uploads WHERE id = $1").bind(id.to_string()).execute(&self.writer).await?;
        Ok(())
    }

    /// Returns the ids of the uploads that expired.
    pub async fn expire_uploads(&self) -> Result<Vec<String>> {
        let delete = sqlx::query_scalar("DELETE FROM uploads WHERE expires_at <= $1 RETURNING id");
        Ok(delete.bind(now().as_millisecond()).fetch_all(&self.writer).await?)
    }

    pub async fn upload_ids(&self, tenant: Option<&str>) -> Result<Vec<Uuid>> {
        let mut query = within("SELECT id FROM uploads", Scope { tenant, owner: None });
        query.build().fetch_all(&self.readers).await?.iter().map(|row| parsed(row, "id")).collect()
    }
}
