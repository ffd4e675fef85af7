//! The rows of tenants' snapshots.

use uuid::Uuid;

use super::sql::{record, sql};
use super::{Result, Store, chartered};
use crate::audit::Event;
use crate::lasting::SnapshotRecord;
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
        let mut transaction = self.database.begin().await?;
        if let Some((id, deleted)) = replaces
            && transaction.run(&sql!("DELETE FROM snapshots WHERE id = $1", id)).await?
        {
            self.append(&mut transaction, deleted).await?;
        }
        let insert = sql!(
            "INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
            snapshot.id,
            &snapshot.tenant,
            &self.node,
            snapshot.name.as_ref(),
            snapshot.saved.size_bytes,
            serde_json::to_string(charter)?,
            serde_json::to_string(snapshot)?,
        );
        self.commit_if_changed(transaction, &insert, created).await
    }

    pub async fn delete_snapshot(&self, id: Uuid, event: Event) -> Result<()> {
        self.change(&sql!("DELETE FROM snapshots WHERE id = $1", id), event).await.map(drop)
    }

    /// With no `tenant`, only an id is found.
    pub async fn snapshot(
        &self,
        tenant: Option<&str>,
        id_or_name: &str,
    ) -> Result<Option<(SnapshotRecord, Charter)>> {
        let mut query = sql!("SELECT record, charter FROM snapshots");
        match id_or_name.parse::<Uuid>() {
            Ok(id) => query.bind(" WHERE id = ", id),
            Err(_) if tenant.is_some() => query.bind(" WHERE name = ", id_or_name),
            Err(_) => return Ok(None),
        };
        self.database.first(query.bind_some(" AND tenant = ", tenant), chartered).await
    }

    /// Newest first.
    pub async fn snapshots(
        &self,
        tenant: Option<&str>,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<SnapshotRecord>> {
        let mut query = sql!("SELECT record FROM snapshots WHERE id < $1", before.unwrap_or(Uuid::max()));
        query.bind_some(" AND tenant = ", tenant).bind(" ORDER BY id DESC LIMIT ", limit);
        self.database.all(&query, record).await
    }
}
