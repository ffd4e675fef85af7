//! A semaphore for each key, which exists only while it is in use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use embercell_sys::threads::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct KeyedSemaphore {
    permits: usize,
    by_key: Mutex<BTreeMap<String, Weak<Semaphore>>>,
}

impl KeyedSemaphore {
    pub fn new(permits: usize) -> Self {
        Self { permits, by_key: Mutex::default() }
    }

    /// Permits are given in order of arrival.
    pub async fn take(&self, key: &str) -> Option<OwnedSemaphorePermit> {
        let semaphore = {
            let mut by_key = lock(&self.by_key);
            by_key.retain(|_, semaphore| semaphore.strong_count() > 0);
            let semaphore =
                by_key.get(key).and_then(Weak::upgrade).unwrap_or(Arc::new(Semaphore::new(self.permits)));
            by_key.insert(key.to_owned(), Arc::downgrade(&semaphore));
            semaphore
        };
        semaphore.acquire_owned().await.ok()
    }
}
