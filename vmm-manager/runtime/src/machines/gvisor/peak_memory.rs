//! The most memory that a sandbox has held. cgroup v2 records it only since Linux 5.19, so before that it is sampled.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embercell_sys::cgroup::Cgroup;
use tokio_util::task::AbortOnDropHandle;

use crate::machines::resources::HostResources;

/// The kernel has no event for a cgroup's use of memory, so it is polled.
const SAMPLE_EVERY: Duration = Duration::from_millis(50);

pub struct PeakMemory {
    cgroup: Cgroup,
    highest_sample: Arc<AtomicU64>,
    _sampling: AbortOnDropHandle<()>,
}

impl PeakMemory {
    /// Sampling begins when the sandbox is claimed, because a pooled one is idle.
    pub fn watch(resources: &HostResources) -> Self {
        let highest_sample = Arc::<AtomicU64>::default();
        let cgroup = resources.cgroup.clone();
        let priority = resources.priority.clone();
        let highest = Arc::clone(&highest_sample);
        let sampling = tokio::spawn(async move {
            priority.until_raised().await;
            if cgroup.peak_memory_bytes().is_some() {
                return;
            }
            while let Some(bytes) = cgroup.memory_bytes() {
                highest.fetch_max(bytes, Relaxed);
                tokio::time::sleep(SAMPLE_EVERY).await;
            }
        });
        Self { cgroup: resources.cgroup.clone(), highest_sample, _sampling: AbortOnDropHandle::new(sampling) }
    }

    pub fn bytes(&self) -> Option<u64> {
        let sampled = || Some(self.cgroup.memory_bytes()?.max(self.highest_sample.load(Relaxed)));
        self.cgroup.peak_memory_bytes().or_else(sampled)
    }
}
