//! Keeps the node's lease, and ends its work in time if it cannot.
//!
//! The node counts from before it asks for a renewal, and the database from when it grants one, plus a margin.
//! So the node has halted its sandboxes before any other may take over, with no need for their clocks to agree.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_store::{Lease, Store, StoreError};
use embercell_sys::threads::lock;
use embercell_types::node::{Peer, Report};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::error::StartError;

/// How often a node looks for what no notice has told it of.
pub const LOOK_EVERY: Duration = Duration::from_secs(1);
/// For halting sandboxes on a busy host.
const MARGIN: Duration = Duration::from_secs(3);
const ONE_TRY: Duration = Duration::from_secs(3);

pub struct Membership {
    lease: Lease,
    /// With the keys of the shapes that it is warm for.
    report: Mutex<(Report, Vec<String>)>,
    is_drained: AtomicBool,
    ended: CancellationToken,
}

impl Membership {
    pub async fn begin(
        store: &Store,
        own: &Peer,
        length: Duration,
        lost: CancellationToken,
    ) -> Result<Arc<Self>, StartError> {
        let deadline = Instant::now() + length;
        let lease =
            store.leases().join(own, embercell_runtime::machines::this_boot()?, length + MARGIN).await?;
        let report = Report { version: env!("CARGO_PKG_VERSION").into(), ..Report::default() };
        let report = Mutex::new((report, Vec::new()));
        let membership =
            Arc::new(Self { lease, report, is_drained: false.into(), ended: CancellationToken::new() });
        let own = Arc::clone(&membership);
        tokio::spawn(async move {
            // A guard, so that the daemon also stops if the renewals end in a panic.
            let lost = lost.drop_guard();
            if own.ended.run_until_cancelled(own.keep(deadline, length)).await.is_none() {
                lost.disarm();
            }
        });
        Ok(membership)
    }

    async fn renew(&self) -> Result<(), StoreError> {
        let (report, warm) = lock(&self.report).clone();
        let is_drained =
            timeout(ONE_TRY, self.lease.renew(&report, &warm)).await.map_err(|_| StoreError::Silent)??;
        self.is_drained.store(is_drained, Relaxed);
        Ok(())
    }

    /// Returns once the lease is lost.
    async fn keep(&self, mut deadline: Instant, length: Duration) {
        let mut is_failing = false;
        // A process that was frozen past its deadline must not save itself with one more renewal.
        while Instant::now() < deadline {
            let asked = Instant::now();
            match timeout_at(deadline, self.renew()).await {
                Err(_) | Ok(Err(StoreError::Fenced)) => break,
                Ok(Ok(())) if is_failing => {
                    tracing::info!("the lease is renewed again");
                    (deadline, is_failing) = (asked + length, false);
                }
                Ok(Ok(())) => deadline = asked + length,
                Ok(Err(_)) if is_failing => {}
                Ok(Err(error)) => {
                    tracing::warn!(%error, "cannot renew the lease; sandboxes are stopped if it runs out");
                    is_failing = true;
                }
            }
            let pause = if is_failing { LOOK_EVERY / 4 } else { LOOK_EVERY };
            tokio::time::sleep_until(deadline.min(asked + pause)).await;
        }
        self.lease.give_up();
    }

    pub async fn finish_start(&self) -> Result<(), StoreError> {
        self.lease.finish_start().await
    }

    /// A node that leaves sandboxes running has one whole lease to come back in.
    pub async fn end(&self, is_coming_back: bool) {
        if self.ended.is_cancelled() {
            return;
        }
        self.ended.cancel();
        {
            let (report, warm) = &mut *lock(&self.report);
            (report.tiers, *warm) = (Vec::new(), Vec::new());
        }
        let _ = match is_coming_back {
            true => self.renew().await,
            false => timeout(ONE_TRY, self.lease.surrender()).await.unwrap_or(Ok(())),
        };
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained.load(Relaxed)
    }

    pub fn set_report(&self, report: Report, warm: Vec<String>) {
        *lock(&self.report) = (report, warm);
    }

    pub fn report(&self) -> Report {
        lock(&self.report).0.clone()
    }
}
