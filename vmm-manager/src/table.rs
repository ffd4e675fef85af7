//! The unfinished tasks or sandboxes that this daemon runs, by id.
//!
//! New work is stored first and entered here second, so a caller can find its row a moment too early. The creator
//! holds the id's lock over both steps, and [`Table::find`] waits for that lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use embercell_sys::threads::lock;
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;

use crate::keyed_semaphore::KeyedSemaphore;

pub struct Table<T> {
    entries: Mutex<BTreeMap<Uuid, Arc<T>>>,
    id_locks: KeyedSemaphore,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: Mutex::default(), id_locks: KeyedSemaphore::new(1) }
    }
}

impl<T> Table<T> {
    /// Hold it from before the work is stored until it has been inserted.
    pub async fn lock_id(&self, id: Uuid) -> Option<OwnedSemaphorePermit> {
        self.id_locks.take(&id.to_string()).await
    }

    pub fn get(&self, id: Uuid) -> Option<Arc<T>> {
        lock(&self.entries).get(&id).cloned()
    }

    /// As [`Self::get`], but it waits if the work is being stored.
    pub async fn find(&self, id: Uuid) -> Option<Arc<T>> {
        if let Some(entry) = self.get(id) {
            return Some(entry);
        }
        drop(self.lock_id(id).await);
        self.get(id)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn insert(&self, id: Uuid, entry: Arc<T>) {
        lock(&self.entries).insert(id, entry);
    }

    pub fn remove(&self, id: Uuid) {
        lock(&self.entries).remove(&id);
    }

    pub fn clear(&self) {
        lock(&self.entries).clear();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_reader_waits_only_for_the_id_that_is_being_stored() {
        let table = Table::default();
        let [stored, other] = [(); 2].map(|()| Uuid::now_v7());
        let storing = table.lock_id(stored).await;
        let mut found = Box::pin(table.find(stored));
        assert!((&mut found).now_or_never().is_none());
        assert_eq!(table.find(other).now_or_never(), Some(None));
        table.insert(stored, Arc::new(7));
        drop(storing);
        assert_eq!(found.await, Some(Arc::new(7)));
    }
}
