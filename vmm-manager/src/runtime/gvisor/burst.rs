//! Lets a sandbox pass its memory limit for as long as its agent needs to kill a process.
//!
//! gVisor cannot kill a process inside a system call, and one `read` can fill all of a large buffer. If the host
//! killed instead, it would kill gVisor, with the sandbox's files. So the sandbox stalls at its limit, and the server
//! raises the limit until the calls have returned. One sandbox does so at a time, and one that stays over is ended.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::config::mib_to_bytes;
use crate::host;
use crate::runtime::Monitor;
use crate::runtime::cgroup::{Cgroup, Limits};
use crate::runtime::site::Site;
use crate::util::blocking;

/// It leaves out the time in which the sandbox waits for the host.
const LONGEST_BURST: Duration = Duration::from_secs(30);
/// That a cgroup's use of memory has fallen has no event.
const SAMPLE_EVERY: Duration = Duration::from_millis(100);

pub struct MemoryBursts {
    watcher: Arc<Watcher>,
    _task: Option<AbortOnDropHandle<()>>,
}

struct Watcher {
    cgroup: Cgroup,
    limits: Limits,
    /// Shared by all of the host's sandboxes.
    turn: Arc<Mutex<()>>,
    /// Held while this sandbox's limit is raised.
    raised: Arc<Mutex<()>>,
    ended_the_sandbox: AtomicBool,
}

impl MemoryBursts {
    /// It begins at the claim, because a sandbox that waits for one does nothing.
    pub fn watch(site: &Site) -> Self {
        let watcher = Arc::new(Watcher {
            cgroup: site.cgroup.clone(),
            limits: site.limits,
            turn: site.burst_turn(),
            raised: Arc::default(),
            ended_the_sandbox: AtomicBool::new(false),
        });
        let start = |burst_bytes| {
            // An earlier server may have died during a burst.
            let unfinished = site.cgroup.altered_limit(&site.limits).filter(|_| site.is_kept());
            let raised = unfinished.and_then(|_| Arc::clone(&watcher.raised).try_lock_owned().ok());
            let (watcher, priority, id) = (Arc::clone(&watcher), site.priority.clone(), site.id.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                priority.until_raised().await;
                let Err(error) = watcher.run(burst_bytes, raised).await;
                tracing::warn!(machine_id = id, %error, "ending a sandbox that cannot be kept to its memory limit");
                watcher.ended_the_sandbox.store(error.kind() == io::ErrorKind::OutOfMemory, SeqCst);
                let _ = watcher.cgroup.kill();
            }))
        };
        Self { _task: site.limits.burst_bytes.map(start), watcher }
    }

    /// Calls `check` at a moment when the sandbox has its usual limit.
    pub async fn between<T>(&self, check: impl FnOnce() -> T) -> T {
        let _usual = self.watcher.raised.lock().await;
        check()
    }

    pub fn ended_the_sandbox(&self) -> bool {
        self.watcher.ended_the_sandbox.load(SeqCst)
    }
}

impl Watcher {
    async fn run(&self, burst_bytes: u64, mut raised: Option<OwnedMutexGuard<()>>) -> io::Result<Infallible> {
        loop {
            let _raised = match raised.take() {
                Some(raised) => raised,
                None => {
                    self.cgroup.until_reached(self.limits.memory_bytes).await?;
                    Arc::clone(&self.raised).lock_owned().await
                }
            };
            let _turn = self.turn.lock().await;
            let extra_bytes = burst_bytes.min(mib_to_bytes(host::available_memory_mib() / 2));
            let burst = self.burst(self.limits.memory_bytes + extra_bytes);
            let overdue = || out_of_memory("it stayed over its limit");
            Monitor::of(&self.cgroup).timeout(LONGEST_BURST, burst).await.ok_or_else(overdue)??;
        }
    }

    /// Returns once the sandbox has its usual limit again.
    async fn burst(&self, ceiling_bytes: u64) -> io::Result<()> {
        loop {
            // Each time, because an attempt to lower it may have failed half way.
            self.cgroup.raise_memory(&self.limits, ceiling_bytes)?;
            tokio::time::sleep(SAMPLE_EVERY).await;
            if self.cgroup.has_reached(ceiling_bytes) {
                return Err(out_of_memory("it needs more than the host can spare"));
            }
            let (cgroup, limits) = (self.cgroup.clone(), self.limits);
            if cgroup.unreclaimable_bytes() < Some(limits.memory_bytes)
                && blocking(move || cgroup.lower_memory(&limits)).await.is_ok()
            {
                return Ok(());
            }
        }
    }
}

fn out_of_memory(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::OutOfMemory, why)
}
