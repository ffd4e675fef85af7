//! The records of imports. A single host keeps them in memory, and a fleet in its store, where every node sees them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use async_trait::async_trait;
use embercell_policy::Scope;
use embercell_store::{Idempotency, Store};
use embercell_sys::threads::lock;
use embercell_types::image::Import;
use jiff::Timestamp;
use uuid::Uuid;

use crate::error::Error;

/// How many finished imports a single host keeps for each tenant.
const MAX_KEPT: usize = 100;

#[async_trait]
pub trait ImportRecords: Send + Sync {
    /// Returns false, and stores nothing, if the idempotency key is taken.
    async fn insert(&self, import: &Import, idempotency: Option<&Idempotency>) -> Result<bool, Error>;

    async fn end(&self, import: &Import) -> Result<(), Error>;

    /// The import that was made with this idempotency key, and the hash of its request.
    async fn made_with(&self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>, Error>;

    /// Newest first.
    async fn list(
        &self,
        scope: Scope<'_>,
        only: Option<Uuid>,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Import>, Error>;

    async fn count_unfinished(&self, tenant: &str) -> Result<u64, Error>;

    async fn expire(&self, ended_before: Timestamp) -> Result<(), Error>;
}

#[derive(Default)]
pub struct InMemory(Mutex<BTreeMap<Uuid, (Import, Option<Idempotency>)>>);

#[async_trait]
impl ImportRecords for InMemory {
    /// A tenant's imports are accepted one at a time, so the key cannot have been taken since it was looked up.
    async fn insert(&self, import: &Import, idempotency: Option<&Idempotency>) -> Result<bool, Error> {
        let mut all = lock(&self.0);
        let done = all.values().rev().filter(|(other, _)| other.tenant == import.tenant && other.done);
        let surplus = Vec::from_iter(done.skip(MAX_KEPT).map(|(old, _)| old.id));
        all.retain(|id, _| !surplus.contains(id));
        all.insert(import.id, (import.clone(), idempotency.cloned()));
        Ok(true)
    }

    async fn end(&self, import: &Import) -> Result<(), Error> {
        lock(&self.0).entry(import.id).and_modify(|(kept, _)| *kept = import.clone());
        Ok(())
    }

    async fn made_with(&self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>, Error> {
        Ok(lock(&self.0).values().find_map(|(import, idempotency)| {
            let idempotency = idempotency.as_ref().filter(|given| given.key == key)?;
            scope
                .contains(&import.tenant, &import.owner)
                .then(|| (import.id, idempotency.request_sha256.clone()))
        }))
    }

    async fn list(
        &self,
        scope: Scope<'_>,
        only: Option<Uuid>,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Import>, Error> {
        let all = lock(&self.0);
        let imports = all.range(..before.unwrap_or(Uuid::max())).rev().map(|(_, (import, _))| import);
        let matches = |import: &&Import| {
            only.is_none_or(|id| id == import.id) && scope.contains(&import.tenant, &import.owner)
        };
        Ok(imports.filter(matches).take(limit as usize).cloned().collect())
    }

    async fn count_unfinished(&self, tenant: &str) -> Result<u64, Error> {
        Ok(lock(&self.0).values().filter(|(import, _)| import.tenant == tenant && !import.done).count()
            as u64)
    }

    async fn expire(&self, ended_before: Timestamp) -> Result<(), Error> {
        lock(&self.0).retain(|_, (import, _)| import.ended_at.is_none_or(|end| end >= ended_before));
        Ok(())
    }
}

pub struct InStore(pub Store);

#[async_trait]
impl ImportRecords for InStore {
    async fn insert(&self, import: &Import, idempotency: Option<&Idempotency>) -> Result<bool, Error> {
        Ok(self.0.imports().insert(import, idempotency).await?)
    }

    async fn end(&self, import: &Import) -> Result<(), Error> {
        Ok(self.0.imports().end(import).await?)
    }

    async fn made_with(&self, scope: Scope<'_>, key: &str) -> Result<Option<(Uuid, String)>, Error> {
        Ok(self.0.imports().made_with(scope, key).await?)
    }

    async fn list(
        &self,
        scope: Scope<'_>,
        only: Option<Uuid>,
        before: Option<Uuid>,
        limit: u32,
    ) -> Result<Vec<Import>, Error> {
        Ok(self.0.imports().list(scope, only, before, limit).await?)
    }

    async fn count_unfinished(&self, tenant: &str) -> Result<u64, Error> {
        Ok(self.0.imports().count_unfinished(tenant).await?)
    }

    async fn expire(&self, ended_before: Timestamp) -> Result<(), Error> {
        Ok(self.0.imports().expire(ended_before).await?)
    }
}
