//! One sandbox's egress, from its claim to its end, across any number of gateways.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use embercell_egress::ledger::Ledger;
use embercell_egress::rules::Asked;
use embercell_egress::wire::{self, Order, Permit, Report};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Gateway, Journal, Tally};
use crate::network::Network;
use crate::runtime::GatewayProcess;
use crate::util::lock;

/// After a second gateway in a row has failed a sandbox, and before a third is tried.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Dropping it cuts the sandbox off.
pub struct Session {
    permit: watch::Sender<Permit>,
    pub tally: Tally,
    finishing: CancellationToken,
    keeper: AbortOnDropHandle<Keeper>,
}

impl Session {
    pub fn begin(gateway: &Arc<Gateway>, network: Arc<Network>, permit: Permit, journal: Journal) -> Self {
        let ((permit, permits), finishing) = (watch::channel(permit), CancellationToken::new());
        let tally = Tally {
            notes: Arc::clone(&journal.notes),
            network: Arc::downgrade(&network),
            permits: permits.clone(),
        };
        let keeper = Keeper {
            gateway: Arc::clone(gateway),
            network,
            permits,
            finishing: finishing.clone(),
            journal,
            failures: 0,
        };
        Self { permit, tally, finishing, keeper: AbortOnDropHandle::new(tokio::spawn(keeper.run())) }
    }

    pub fn asked(&self) -> Asked {
        self.permit.borrow().rules.asked.clone()
    }

    /// Open connections that the new permit does not allow are cut.
    pub fn replace(&self, new: Permit) {
        self.permit.send_if_modified(|permit| std::mem::replace(permit, new) != *permit);
    }

    /// For once the guest is dead. On return the sandbox has no connection, and the gateway none of its secrets.
    pub async fn finish(self) -> Ledger {
        self.finishing.cancel();
        let Ok(keeper) = self.keeper.await else { return Ledger { incomplete: true, ..Ledger::default() } };
        let rejected = self.tally.rejected();
        keeper.gateway.metrics.note_denials(&rejected);
        self.tally.ledger_with(rejected)
    }

    /// For a sandbox that runs on. Its connections are closed, and its journal has all that was reported.
    pub async fn suspend(self) {
        self.finishing.cancel();
        if let Ok(mut keeper) = self.keeper.await {
            note_unsaved(keeper.journal.save().await);
        }
    }
}

/// Only a restart would need the file, and that makes the record incomplete in any case.
fn note_unsaved(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "cannot save a sandbox's egress record");
    }
}

struct Keeper {
    gateway: Arc<Gateway>,
    network: Arc<Network>,
    permits: watch::Receiver<Permit>,
    finishing: CancellationToken,
    journal: Journal,
    /// Since the last report.
    failures: u32,
}

impl Keeper {
    async fn run(mut self) -> Self {
        loop {
            // A sandbox that never uses the network costs the gateway nothing.
            let waited = self.finishing.run_until_cancelled(self.network.until_traffic()).await;
            if waited.is_none() && !self.network.has_traffic() {
                break;
            }
            let Err(error) = self.serve().await else { break };
            tracing::warn!(%error, "a sandbox lost its gateway");
            (lock(&self.journal.notes).ledger.incomplete, self.failures) = (true, self.failures + 1);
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
        self.gateway.config.get().start_timeout() + 2 * wire::REPORT_EVERY
    }

    /// Ends with the gateway's last report.
    async fn converse(&mut self, process: &GatewayProcess) -> io::Result<()> {
        let (mut reports, mut orders) = wire::open_channel(process.attach(&self.network).await?);
        let (patience, finishing, mut permits) =
            (self.patience(), self.finishing.clone(), self.permits.clone());
        let (permit, limits) =
            (permits.borrow_and_update().clone(), self.gateway.config.get().limits.for_egress());
        let mut order = Order::Begin { permit, limits, stand_ins: lock(&self.journal.notes).stand_ins.all() };
        let ordering = async {
            loop {
                wire::send(&mut orders, &order).await?;
                if matches!(order, Order::Finish) {
                    tokio::time::sleep(patience).await;
                    return Err(io::ErrorKind::TimedOut.into());
                }
                order = match finishing.run_until_cancelled(permits.changed()).await {
                    Some(Ok(())) => Order::Replace(permits.borrow_and_update().clone()),
                    _ => Order::Finish,
                };
            }
        };
        let reading = async {
            loop {
                let report: Report = tokio::time::timeout(patience, reports.receive()).await??;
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
