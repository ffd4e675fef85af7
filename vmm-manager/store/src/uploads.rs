//! Upload rows.

use embercell_policy::Scope;
use embercell_types::record::Upload;
use embercell_types::time::now;
use uuid::Uuid;

use crate::conditions::within;
use crate::context::Context;
use crate::error::Result;
use crate::sql::{Row, Sql, id, sql};

fn upload(row: &Row) -> Result<Upload> {
    Ok(Upload {
        id: id(row)?,
        tenant: row.get("tenant")?,
        owner: row.get("owner")?,
        size_bytes: row.amount("size_bytes")?,
        sha256: row.get("sha256")?,
        expires_at: row.time("expires_at")?.unwrap_or_default(),
    })
}

fn unexpired(scope: Scope<'_>) -> Sql {
    let mut query = within("SELECT id, tenant, owner, size_bytes, sha256, expires_at FROM uploads", scope);
    query.bind(" AND expires_at > ", now());
    query
}

#[derive(Clone, Copy)]
pub struct UploadRepository<'a> {
    pub(crate) context: &'a Context,
}

impl UploadRepository<'_> {
    /// Returns the stored upload, which is the earlier one if the idempotency key is taken.
    pub async fn insert(self, new: &Upload, idempotency_key: Option<&str>) -> Result<Upload> {
        let insert = sql!(
            "INSERT INTO uploads (id, tenant, owner, node, idempotency_key, size_bytes, sha256, expires_at) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
             ON CONFLICT (tenant, owner, idempotency_key) WHERE idempotency_key IS NOT NULL \
             DO UPDATE SET expires_at = excluded.expires_at \
             RETURNING id, tenant, owner, size_bytes, sha256, expires_at",
            new.id,
            &new.tenant,
            &new.owner,
            &self.context.node,
            idempotency_key,
            new.size_bytes,
            &new.sha256,
            new.expires_at,
        );
        let mut transaction = self.context.database.begin().await?;
        let stored = upload(transaction.rows(&insert).await?.first().ok_or(sqlx::Error::RowNotFound)?)?;
        transaction.commit().await.map(|()| stored)
    }

    pub async fn get(self, scope: Scope<'_>, id: Uuid) -> Result<Option<Upload>> {
        self.context.database.first(unexpired(scope).bind(" AND id = ", id), upload).await
    }

    /// Newest first.
    pub async fn list(self, scope: Scope<'_>, before: Option<Uuid>, limit: u32) -> Result<Vec<Upload>> {
        let mut query = unexpired(scope);
        self.context
            .database
            .all(query.bind_some(" AND id < ", before).bind(" ORDER BY id DESC LIMIT ", limit), upload)
            .await
    }

    pub async fn made_with(self, scope: Scope<'_>, idempotency_key: &str) -> Result<Option<Upload>> {
        self.context
            .database
            .first(unexpired(scope).bind(" AND idempotency_key = ", idempotency_key), upload)
            .await
    }

    pub async fn delete(self, id: Uuid) -> Result<()> {
        self.context.database.write(&sql!("DELETE FROM uploads WHERE id = $1", id)).await.map(drop)
    }

    /// Returns the ids of the uploads that expired.
    pub async fn expire(self) -> Result<Vec<Uuid>> {
        let delete = sql!("DELETE FROM uploads WHERE expires_at <= $1 RETURNING id", now());
        self.context.database.write(&delete).await?.iter().map(id).collect()
    }

    pub async fn ids(self, tenant: Option<&str>) -> Result<Vec<Uuid>> {
        self.context.database.all(&within("SELECT id FROM uploads", Scope { tenant, owner: None }), id).await
    }
}
