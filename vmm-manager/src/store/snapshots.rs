//! The rows of tenants' snapshots.

use sqlx::QueryBuilder;
use uuid::Uuid;

use super::conditions::push_scope;
use super::{Result, Store, chartered};
use crate::audit::Event;
use crate::lasting::SnapshotRecord;
use crate::policy::Scope;
use crate::policy::lasting::Charter;

impl Store {
    /// Returns false, and changes nothing, if its name is taken by any but the one that it `replaces`.
    pub async fn insert_snapshot(
        &self,
        snapshot: &SnapshotRecord,
        charter: &Charter,
        created: Event,
        replaces: Option<(Uuid, Event)>,
    ) -> Result<bool> {
        let mut transaction = self.writer.begin().await?;
        if let Some((id, deleted)) = replaces {
            let delete = sqlx::query("DELETE FROM snapshots WHERE id = $1").bind(id.to_string());
            if delete.execute(&mut *transaction).await?.rows_affected() > 0 {
                self.append(&mut transaction, deleted).await?;
            }
        }
        let inserted =
            sqlx::query("INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING")
                .bind(snapshot.id.to_string())
                .bind(&snapshot.tenant)
                .bind(&self.node)
                .bind(&snapshot.name)
                .bind(snapshot.saved.size_bytes.cast_signed())
                .bind(serde_json::to_string(charter)?)
                .bind(serde_json::to_string(snapshot)?)
                .execute(&mut *transaction)
                .await?;
        self.commit_if_changed(transaction, inserted, created).await
    }

    pub async fn delete_snapshot(&self, id: Uuid, event: Event) -> Result<()> {
        let mut transaction = self.writer.begin().await?;
        let delete = sqlx::query("DELETE FROM snapshots WHERE id = $1").bind(id.to_string());
        let deleted = delete.execute(&mut *transaction).await?;
        self.commit_if_changed(transaction, deleted, event).await.map(drop)
    }

    /// With no `tenant`, only an id is found.
    pub async fn snapshot(
        &self,
        tenant: Option<&str>,
        id_or_name: &str,
    ) -> Result<Option<(SnapshotRecord, Charter)>> {
        let mut query = QueryBuilder::new("SELECT record, charter FROM snapshots WHERE ");
        match id_or_name.parse::<Uuid>() {
            Ok(id) => query.push("id = ").push_bind(id.to_string()),
            Err(_) if tenant.is_some() => query.push("name = ").push_bind(id_or_name),
            Err(_) => return Ok(None),
        };
        push_scope(&mut query, Scope { tenant, owner: None });
        query.build_query_as().fetch_optional(&self.readers).await?.map(chartered).transpose()
    }

    /// Newest first.
    pub async fn snapshots(
        &self,
        tenant: Option<&str>,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<SnapshotRecord>> {
        let mut query = QueryBuilder::new("SELECT record FROM snapshots WHERE id < ");
        push_scope(query.push_bind(before.unwrap_or(Uuid::max()).to_string()), Scope { tenant, owner: None });
        query.push(" ORDER BY id DESC LIMIT ").push_bind(i64::from(limit));
        let records: Vec<String> = query.build_query_scalar().fetch_all(&self.readers).await?;
        Ok(records.iter().map(|record| serde_json::from_str(record)).collect::<Result<_, _>>()?)
    }
}
