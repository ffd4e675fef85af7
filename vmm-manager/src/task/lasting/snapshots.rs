//! Finds, shares and deletes snapshots. Another owner's does not exist, unless it is shared.

use std::sync::Arc;

use embercell_policy::Caller;
use embercell_store::audit::Event;
use embercell_types::record::Page;
use embercell_types::sandbox::SnapshotRecord;
use embercell_types::visibility::{Visibility, meant_by};
use uuid::Uuid;

use super::heirs::erase;
use crate::error::Error;
use crate::task::Service;

impl Service {
    /// `owner` is for a name that several owners have.
    pub async fn snapshot(
        &self,
        caller: &Caller,
        id_or_name: &str,
        owner: Option<&str>,
    ) -> Result<SnapshotRecord, Error> {
        let candidates = match id_or_name.parse() {
            Ok(id) => Vec::from_iter(self.store.snapshots().get(id).await?.map(|(snapshot, _)| snapshot)),
            Err(_) => self.store.snapshots().named(&caller.key.tenant, id_or_name).await?,
        };
        caller.pick(candidates, owner)?.ok_or(Error::NotFound("snapshot"))
    }

    /// An admin can start from another owner's private snapshot, but only by its id.
    pub async fn snapshot_to_start(
        &self,
        caller: &Caller,
        id_or_name: &str,
    ) -> Result<Option<SnapshotRecord>, Error> {
        let Ok(id) = id_or_name.parse() else {
            return Ok(meant_by(
                &caller.key.owner,
                self.store.snapshots().named(&caller.key.tenant, id_or_name).await?,
            ));
        };
        let found = self.store.snapshots().get(id).await?.map(|(snapshot, _)| snapshot);
        Ok(found.filter(|snapshot| snapshot.tenant == caller.key.tenant && caller.scope().shows(snapshot)))
    }

    pub async fn snapshots(
        &self,
        caller: &Caller,
        cursor: Option<Uuid>,
        limit: u32,
    ) -> Result<Page<SnapshotRecord>, Error> {
        let snapshots = self.store.snapshots().list(caller.scope(), cursor, limit + 1).await?;
        Ok(Page::of(snapshots, limit, |snapshot| snapshot.id.to_string()))
    }

    /// The sandboxes that began with it go on.
    pub async fn set_snapshot_visibility(
        &self,
        caller: &Caller,
        id_or_name: &str,
        owner: Option<&str>,
        visibility: Visibility,
    ) -> Result<SnapshotRecord, Error> {
        let snapshot = SnapshotRecord { visibility, ..self.snapshot(caller, id_or_name, owner).await? };
        caller.require_control(&snapshot)?;
        let event = Event::visibility_changed(caller, "snapshot", snapshot.id, &snapshot);
        match self.store.snapshots().set_visibility(&snapshot, event).await? {
            true => Ok(snapshot),
            false => Err(Error::NameTaken {
                name: snapshot.name.unwrap_or_default(),
                holder: "another shared snapshot",
            }),
        }
    }

    /// The sandboxes that began with it go on.
    pub async fn delete_snapshot(
        self: &Arc<Self>,
        caller: &Caller,
        id_or_name: &str,
        owner: Option<&str>,
    ) -> Result<(), Error> {
        let snapshot = self.snapshot(caller, id_or_name, owner).await?;
        caller.require_control(&snapshot)?;
        // A node that is down erases the files at its next start.
        if let Err(elsewhere @ Error::Elsewhere(_)) = self.require_here(snapshot.id).await {
            return Err(elsewhere);
        }
        let deleted = Event::snapshot_deleted(caller, &snapshot);
        self.detached(|service| async move {
            service.store.snapshots().delete(snapshot.id, deleted).await?;
            erase(service.lasting.dirs.of(snapshot.id)).await
        })
        .await
    }
}
