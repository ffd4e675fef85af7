//! One sandbox's egress, from its claim to its end, across any number of gateways.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use embercell_egress::ledger::{Ledger, Reason};
use embercell_egress::stand_ins::StandIns;
use embercell_egress::wire::{self, Order, Permit, Report};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Gateway;
use crate::network::{Network, Rejected};
use crate::runtime::GatewayProcess;

/// After a second gateway in a row has failed a sandbox, and before a third is tried.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Dropping it cuts the sandbox off.
pub struct Session {
    permit: watch::Sender<Permit>,
    finishing: CancellationToken,
    keeper: AbortOnDropHandle<Ledger>,
}

impl Session {
    pub fn begin(gateway: &Arc<Gateway>, network: Arc<Network>, permit: Permit) -> Self {
        let ((permit, permits), finishing) = (watch::channel(permit), CancellationToken::new());
        let keeper = Keeper {
            gateway: Arc::clone(gateway),
            network,
            permits,
            finishing: finishing.clone(),
            ledger: Ledger::default(),
            stand_ins: StandIns::default(),
            failures: 0,
        };
        Self { permit, finishing, keeper: AbortOnDropHandle::new(tokio::spawn(keeper.run())) }
    }

    /// Open connections that the new permit does not allow are cut.
    pub fn replace(&self, new: Permit) {
        self.permit.send_if_modified(|permit| std::mem::replace(permit, new) != *permit);
    }

    /// For once the guest is dead. On return the sandbox has no connection, and the gateway none of its secrets.
    pub async fn finish(self) -> Ledger {
        self.finishing.cancel();
        self.keeper.await.unwrap_or(Ledger { incomplete: true, ..Ledger::default() })
    }
}

struct Keeper {
    gateway: Arc<Gateway>,
    network: Arc<Network>,
    permits: watch::Receiver<Permit>,
    finishing: CancellationToken,
    ledger: Ledger,
    stand_ins: StandIns,
    /// Since the last report.
    failures: u32,
}

impl Keeper {
    async fn run(mut self) -> Ledger {
        loop {
            // A sandbox that never uses the network costs the gateway nothing.
            let waited = self.finishing.run_until_cancelled(self.network.until_traffic()).await;
            if waited.is_none() && !self.network.has_traffic() {
                break;
            }
            let Err(error) = self.serve().await else { break };
            tracing::warn!(%error, "a sandbox lost its gateway");
            (self.ledger.incomplete, self.failures) = (true, self.failures + 1);
            if self.failures > 1 {
                self.network.turn_away_traffic();
                if self.finishing.run_until_cancelled(tokio::time::sleep(RETRY_AFTER)).await.is_none() {
                    break;
                }
            }
        }
        self.close_ledger()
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
        self.gateway.config.start_timeout() + 2 * wire::REPORT_EVERY
    }

    /// Ends with the gateway's last report.
    async fn converse(&mut self, process: &GatewayProcess) -> io::Result<()> {
        let (mut reports, mut orders) = wire::open_channel(process.attach(&self.network).await?);
        let (patience, finishing, mut permits) =
            (self.patience(), self.finishing.clone(), self.permits.clone());
        let (permit, limits) = (permits.borrow_and_update().clone(), self.gateway.config.limits.for_egress());
        let mut order = Order::Begin { permit, limits, stand_ins: self.stand_ins.all() };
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
                self.ledger.add(report.ledger);
                report.stand_ins.into_iter().for_each(|(address, name)| self.stand_ins.insert(address, name));
                self.failures = 0;
                if report.is_last {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            outcome = reading => outcome,
            outcome = ordering => outcome,
        }
    }

    fn close_ledger(mut self) -> Ledger {
        match self.network.rejections() {
            Ok(rejections) => {
                for Rejected { address, protocol, port, reason, packets } in rejections.rows {
                    let host =
                        self.stand_ins.name_at(address).map_or(address.to_string(), ToString::to_string);
                    self.ledger.deny(&host, protocol, port, reason, packets);
                }
                self.ledger.truncated |= rejections.is_full;
            }
            Err(error) => {
                tracing::error!(%error, "cannot read what a sandbox's rules rejected");
                self.ledger.incomplete = true;
            }
        }
        let permit = self.permits.borrow();
        for row in &mut self.ledger.denied {
            // A lookup for IPv6 alone was listed, and not counted.
            row.count = row.count.max(1);
            let host = row.host.parse().ok().filter(|_| row.reason == Reason::NotRequested.to_string());
            row.allow =
                host.and_then(|host| permit.rules.suggest(&host, row.port)).map(|entry| entry.to_string());
        }
        self.ledger
    }
}
