//! Import rows, so that any node can report on an import. Only the node that runs it knows its progress.

use embercell_policy::Scope;
use embercell_types::image::Import;
use jiff::Timestamp;
use uuid::Uuid;

use crate::conditions::within;
use crate::context::Context;
use crate::error::Result;
use crate::idempotency::{self, Idempotency};
use crate::sql::{record, sql};

#[derive(Clone, Copy)]
pub struct ImportRepository<'a> {
    pub(crate) context: &'a Context,
}

impl ImportRepository<'_> {
    /// Returns false, and stores nothing, if the idempotency key is taken.
    pub async fn insert(self, import: &Import, idempotency: Option<&Idempotency>) -> Result<bool> {
        let insert = sql!(
            "INSERT INTO imports VALUES ($1, $2, $3, $4, $5, $6, $7, NULL, $8) ON CONFLICT DO NOTHING",
            import.id,
            &import.tenant,
            &import.owner,
            &self.context.node,
            self.context.term(),
            idempotency.map(|idempotency| &idempotency.key),
            idempotency.map(|idempotency| &idempotency.request_sha256),
            serde_json::to_string(import)?,
        );
        let mut transaction = self.context.database.begin().await?;
        let is_new = transaction.run(&insert).await?;
        transaction.commit().await.map(|()| is_new)
    }

    pub async fn end(self, import: &Import) -> Result<()> {
        let update = sql!(
            "UPDATE imports SET ended_at = $2, record = $3 WHERE id = $1 AND ended_at IS NULL",
            import.id,
            import.ended_at,
            serde_json::to_string(import)?,
        );
        self.context.database.write(&update).await.map(drop)
    }

    pub async fn made_with(self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>> {
        idempotency::find(&self.context.database, "SELECT id, request_sha256 FROM imports", scope, key).await
    }

    /// Newest first.
    pub async fn list(
        self,
        scope: Scope<'_>,
        only: Option<Uuid>,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Import>> {
        let mut query = within("SELECT record FROM imports", scope);
        query
            .bind_some(" AND id = ", only)
            .bind_some(" AND id < ", before)
            .bind(" ORDER BY id DESC LIMIT ", limit);
        self.context.database.all(&query, record).await
    }

    pub async fn count_unfinished(self, tenant: &str) -> Result<u64> {
        let count =
            sql!("SELECT COUNT(*) AS amount FROM imports WHERE tenant = $1 AND ended_at IS NULL", tenant);
        self.context.database.amount(&count).await
    }

    /// The unfinished imports whose daemon is gone.
    pub async fn orphaned(self) -> Result<Vec<Import>> {
        let query = sql!(
            "SELECT record FROM imports WHERE ended_at IS NULL AND NOT EXISTS \
             (SELECT 1 FROM nodes WHERE nodes.id = node AND nodes.term = imports.term AND is_down = 0)"
        );
        self.context.database.all(&query, record).await
    }

    pub async fn expire(self, ended_before: Timestamp) -> Result<()> {
        self.context
            .database
            .write(&sql!("DELETE FROM imports WHERE ended_at < $1", ended_before))
            .await
            .map(drop)
    }
}
