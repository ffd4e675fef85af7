//! One sandbox's egress, from its claim to its end, across any number of gateways.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use embercell_egress::wire::{self, Order, Permit, Report};
use embercell_runtime::machines::{GatewayProcess, Monitor};
use embercell_runtime::network::Network;
use embercell_sys::threads::lock;
use embercell_types::egress::ledger::Ledger;
use embercell_types::egress::rules::Asked;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{EgressCounters, Gateway, Journal};

/// After a second gateway in a row has failed a sandbox, and before a third is tried.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Dropping it cuts the sandbox off.
pub struct EgressSession {
    permit: watch::Sender<Permit>,
    pub tally: EgressCounters,
    finishing: CancellationToken,
    drain: Drain,
    driver: AbortOnDropHandle<Driver>,
}

/// Each is cancelled once it is so.
#[derive(Clone, Default)]
struct Drain {
    has_traffic: CancellationToken,
    is_asked_for: CancellationToken,
    is_done: CancellationToken,
}

impl EgressSession {
    pub fn begin(gateway: &Arc<Gateway>, network: Arc<Network>, permit: Permit, journal: Journal) -> Self {
        let ((permit, permits), finishing) = (watch::channel(permit), CancellationToken::new());
        let tally = EgressCounters {
            notes: Arc::clone(&journal.notes),
            network: Arc::downgrade(&network),
            permits: permits.clone(),
        };
        let drain = Drain::default();
        let driver = Driver {
            drain: drain.clone(),
            gateway: Arc::clone(gateway),
            network,
            permits,
            finishing: finishing.clone(),
            journal,
            failures: 0,
        };
        Self { permit, tally, finishing, drain, driver: AbortOnDropHandle::new(tokio::spawn(driver.run())) }
    }

    pub fn asked(&self) -> Asked {
        self.permit.borrow().rules.asked.clone()
    }

    /// Open connections that the new permit does not allow are cut.
    pub fn replace(&self, new: Permit) {
        self.permit.send_if_modified(|permit| std::mem::replace(permit, new) != *permit);
    }

    pub fn has_been_used(&self) -> bool {
        // In this order, because the gateway takes what waits.
        self.tally.network.upgrade().is_some_and(|network| network.has_traffic())
            || self.drain.has_traffic.is_cancelled()
    }

    /// For once the guest's processes are dead. Returns when all that they sent has left. The caller sets the deadline.
    pub async fn drain(&self) {
        self.drain.is_asked_for.cancel();
        self.drain.is_done.cancelled().await;
    }

    /// For once the guest is dead. On return the sandbox has no connection, and the gateway none of its secrets.
    pub async fn finish(self) -> Ledger {
        self.finishing.cancel();
        let Ok(driver) = self.driver.await else { return Ledger { incomplete: true, ..Ledger::default() } };
        let rejected = self.tally.rejected();
        driver.gateway.metrics.note_denials(&rejected);
        self.tally.ledger_with(rejected)
    }

    /// For a sandbox that runs on. Its connections are closed, and its journal has all that was reported.
    pub async fn suspend(self) {
        self.finishing.cancel();
        if let Ok(mut driver) = self.driver.await {
            note_unsaved(driver.journal.save().await);
        }
    }
}

/// Only a restart would need the file, and that makes the record incomplete in any case.
fn note_unsaved(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "cannot save a sandbox's egress record");
    }
}

/// Reports come each second, so the timer, which costs more, starts only once one is late.
async fn unless_silent<T>(
    monitor: &Monitor,
    patience: Duration,
    report: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let mut report = std::pin::pin!(report);
    match tokio::time::timeout(2 * wire::REPORT_EVERY, &mut report).await {
        Ok(report) => report,
        Err(_) => monitor.timeout(patience, report).await.ok_or(io::ErrorKind::TimedOut)?,
    }
}

struct Driver {
    gateway: Arc<Gateway>,
    network: Arc<Network>,
    permits: watch::Receiver<Permit>,
    finishing: CancellationToken,
    drain: Drain,
    journal: Journal,
    /// Since the last report.
    failures: u32,
}

impl Driver {
    async fn run(mut self) -> Self {
        loop {
            // A sandbox that never uses the network costs the gateway nothing.
            let waited = self.finishing.run_until_cancelled(self.network.until_traffic()).await;
            if waited.is_none() && !self.network.has_traffic() {
                break;
            }
            self.drain.has_traffic.cancel();
            let Err(error) = self.serve().await else { break };
            tracing::warn!(%error, "a sandbox lost its gateway");
            (lock(&self.journal.notes).ledger.incomplete, self.failures) = (true, self.failures + 1);
            if self.drain.is_asked_for.is_cancelled() {
                self.drain.is_done.cancel();
            }
            if self.failures > 1 {
                self.network.turn_away_traffic();
                if self.finishing.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await.is_none() {
                    break;
                }
            }
        }
        self
    }

    async fn serve(&mut self) -> io::Result<()> {
        let process = self.gateway.running().await?;
        let outcome = self.converse(&process).await;
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
            process.kill()?;
            let _ = tokio::time::timeout(self.patience(), process.death()).await;
        }
        outcome
    }

    fn patience(&self) -> Duration {
        self.gateway.config.get().start_timeout()
    }

    /// Ends with the gateway's last report.
    async fn converse(&mut self, process: &GatewayProcess) -> io::Result<()> {
        let (mut reports, mut orders) = wire::open_channel(process.attach(&self.network).await?);
        let (patience, finishing, mut permits) =
            (self.patience(), self.finishing.clone(), self.permits.clone());
        let (permit, limits) =
            (permits.borrow_and_update().clone(), self.gateway.config.get().limits.for_egress());
        let mut order = Order::Begin { permit, limits, stand_ins: lock(&self.journal.notes).stand_ins.all() };
        let (monitor, drain, mut is_draining) = (process.monitor(), self.drain.clone(), false);
        let ordering = async {
            loop {
                wire::send(&mut orders, &order).await?;
                if matches!(order, Order::Finish) {
                    monitor.timer().reach(patience + 2 * wire::REPORT_EVERY).await;
                    return Err(io::ErrorKind::TimedOut.into());
                }
                order = tokio::select! {
                    biased;
                    () = finishing.cancelled() => Order::Finish,
                    Ok(()) = permits.changed() => Order::Replace(permits.borrow_and_update().clone()),
                    () = drain.is_asked_for.cancelled(), if !is_draining => {
                        is_draining = true;
                        Order::Drain
                    }
                };
            }
        };
        let reading = async {
            loop {
                let report = unless_silent(&monitor, patience, reports.receive::<Report>()).await?;
                if report.is_drained {
                    drain.is_done.cancel();
                }
                let is_last = report.is_last;
                self.gateway.metrics.note_denials(&report.ledger);
                self.journal.add(report);
                self.failures = 0;
                if is_last {
                    return Ok(());
                }
                note_unsaved(self.journal.save_if_due().await);
            }
        };
        tokio::select! {
            outcome = reading => outcome,
            outcome = ordering => outcome,
        }
    }
}
