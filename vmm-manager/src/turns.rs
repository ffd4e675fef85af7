//! Lets only a few at a time do the same thing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use embercell_sys::threads::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct KeyedSemaphore {
    at_once: usize,
    lines: Mutex<BTreeMap<String, Weak<Semaphore>>>,
}

impl KeyedSemaphore {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, lines: Mutex::default() }
    }

    /// In order of arrival. The turn lasts until what this returns is dropped.
    pub async fn take(&self, key: &str) -> Option<OwnedSemaphorePermit> {
        let line = {
            let mut lines = lock(&self.lines);
            lines.retain(|_, line| line.strong_count() > 0);
            let line =
                lines.get(key).and_then(Weak::upgrade).unwrap_or(Arc::new(Semaphore::new(self.at_once)));
            lines.insert(key.to_owned(), Arc::downgrade(&line));
            line
        };
        line.acquire_owned().await.ok()
    }
}
