//! The CPU priority of a sandbox. A pooled one has a low priority until it is claimed.

use std::io;
use std::sync::{Arc, Mutex};

use embercell_sys::cgroup::Cgroup;
use embercell_sys::error::unless_missing;
use embercell_sys::threads::lock;
use tokio_util::sync::CancellationToken;

/// It can be raised at any moment, even before its sandbox has a cgroup.
#[derive(Clone)]
pub struct Priority {
    raised: CancellationToken,
    cgroup: Arc<Mutex<Option<Cgroup>>>,
}

impl Priority {
    pub fn low() -> Self {
        Self { raised: CancellationToken::new(), cgroup: Arc::default() }
    }

    pub fn high() -> Self {
        let priority = Self::low();
        priority.raised.cancel();
        priority
    }

    pub fn is_low(&self) -> bool {
        !self.raised.is_cancelled()
    }

    pub fn raise(&self) -> io::Result<()> {
        let cgroup = lock(&self.cgroup);
        self.raised.cancel();
        cgroup.iter().try_for_each(|cgroup| unless_missing(cgroup.set_yielding(false)).map(drop))
    }

    pub async fn until_raised(&self) {
        self.raised.cancelled().await;
    }

    pub(super) fn apply_to(&self, cgroup: &Cgroup) -> io::Result<()> {
        let mut current = lock(&self.cgroup);
        if self.is_low() { current.insert(cgroup.clone()).set_yielding(true) } else { Ok(()) }
    }
}
