//! Upload rows.

use jiff::Timestamp;
use uuid::Uuid;

use super::{Result, Store};
use crate::policy::Caller;
use crate::record::Upload;
use crate::util::now;

type Row = (String, i64, String, i64);

fn upload((id, size_bytes, sha256, expires_at): Row) -> Option<Upload> {
    let expires_at = Timestamp::from_millisecond(expires_at).ok()?;
    Some(Upload { id: id.parse().ok()?, size_bytes: size_bytes.cast_unsigned(), sha256, expires_at })
}

impl Store {
    /// Returns the upload that now stands: the earlier one, if the idempotency key is taken.
    pub async fn insert_upload(
        &self,
        caller: &Caller,
        new: &Upload,
        idempotency_key: Option<&str>,
    ) -> Result<Upload> {
        let row: Row = sqlx::query_as(
            "INSERT INTO uploads (id, tenant, owner, node, idempotency_key, size_bytes, sha256, expires_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
             ON CONFLICT (tenant, owner, idempotency_key) WHERE idempotency_key IS NOT NULL \
             DO UPDATE SET expires_at = excluded.expires_at RETURNING id, size_bytes, sha256, expires_at",
        )
        .bind(new.id.to_string())
        .bind(&caller.tenant)
        .bind(&caller.owner)
        .bind(&self.node)
        .bind(idempotency_key)
        .bind(new.size_bytes.cast_signed())
        .bind(&new.sha256)
        .bind(new.expires_at.as_millisecond())
        .fetch_all(&self.writer)
        .await?
        .pop()
        .ok_or(sqlx::Error::RowNotFound)?;
        Ok(upload(row).ok_or(sqlx::Error::RowNotFound)?)
    }

    pub async fn upload(&self, caller: &Caller, id: Uuid) -> Result<Option<Upload>> {
        let row = sqlx::query_as(
            "SELECT id, size_bytes, sha256, expires_at FROM uploads \
             WHERE id = $1 AND tenant = $2 AND owner = $3 AND expires_at > $4",
        )
        .bind(id.to_string())
        .bind(&caller.tenant)
        .bind(&caller.owner)
        .bind(now().as_millisecond())
        .fetch_optional(&self.readers)
        .await?;
        Ok(row.and_then(upload))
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

    pub async fn upload_ids(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM uploads").fetch_all(&self.readers).await?)
    }
}
