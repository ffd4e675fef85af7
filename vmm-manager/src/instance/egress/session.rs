//! One instance's egress, from its start to its end, across any number of gateways.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use embercell_egress::wire::{self, ControlMessage, EgressPolicy, Report};
use embercell_runtime::machines::{GatewayProcess, Monitor};
use embercell_runtime::network::Network;
use embercell_sys::threads::lock;
use embercell_types::egress::ledger::Ledger;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::counters::EgressCounters;
use super::gateway::Gateway;
use super::journal::Journal;

/// After a second gateway in a row has failed a sandbox, and before a third is tried.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Dropping it cuts the sandbox off.
pub struct EgressSession {
    pub counters: EgressCounters,
    finishing: CancellationToken,
    drain: Drain,
    link: AbortOnDropHandle<GatewayLink>,
}

/// Each token is cancelled once what it names is true.
#[derive(Clone, Default)]
struct Drain {
    has_traffic: CancellationToken,
    is_asked_for: CancellationToken,
    is_done: CancellationToken,
}

impl EgressSession {
    pub fn begin(
        gateway: &Arc<Gateway>,
        network: Arc<Network>,
        policies: watch::Receiver<EgressPolicy>,
        journal: Journal,
    ) -> Self {
        let finishing = CancellationToken::new();
        let counters = EgressCounters {
            notes: Arc::clone(&journal.notes),
            network: Arc::downgrade(&network),
            policies: policies.clone(),
        };
        let drain = Drain::default();
        let link = GatewayLink {
            drain: drain.clone(),
            gateway: Arc::clone(gateway),
            network,
            policies,
            finishing: finishing.clone(),
            journal,
            failures: 0,
        };
        Self { counters, finishing, drain, link: AbortOnDropHandle::new(tokio::spawn(link.run())) }
    }

    pub fn has_been_used(&self) -> bool {
        // In this order, because the gateway takes what waits.
        self.counters.network.upgrade().is_some_and(|network| network.has_traffic())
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
        let Ok(link) = self.link.await else { return Ledger { incomplete: true, ..Ledger::default() } };
        let rejected = self.counters.rejected();
        link.gateway.metrics.note_denials(&rejected);
        self.counters.ledger_with(rejected)
    }

    /// For a sandbox that runs on. Its connections are closed, and its journal has all that was reported.
    pub async fn suspend(self) {
        self.finishing.cancel();
        if let Ok(mut link) = self.link.await {
            note_unsaved(link.journal.save().await);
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

struct GatewayLink {
    gateway: Arc<Gateway>,
    network: Arc<Network>,
    policies: watch::Receiver<EgressPolicy>,
    finishing: CancellationToken,
    drain: Drain,
    journal: Journal,
    /// Since the last report.
    failures: u32,
}

impl GatewayLink {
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
            lock(&self.journal.notes).ledger.incomplete = true;
            self.failures += 1;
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
        let outcome = self.exchange_messages(&process).await;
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
    async fn exchange_messages(&mut self, process: &GatewayProcess) -> io::Result<()> {
        let (mut reports, mut messages) = wire::open_channel(process.attach(&self.network).await?);
        let patience = self.patience();
        let finishing = self.finishing.clone();
        let mut policies = self.policies.clone();
        let policy = policies.borrow_and_update().clone();
        let limits = self.gateway.config.get().limits.for_egress();
        let mut message =
            ControlMessage::Begin { policy, limits, addresses: lock(&self.journal.notes).addresses.all() };
        let monitor = process.monitor();
        let drain = self.drain.clone();
        let mut is_draining = false;
        let ordering = async {
            loop {
                wire::send(&mut messages, &message).await?;
                if matches!(message, ControlMessage::Finish) {
                    monitor.timer().reach(patience + 2 * wire::REPORT_EVERY).await;
                    return Err(io::ErrorKind::TimedOut.into());
                }
                message = tokio::select! {
                    biased;
                    () = finishing.cancelled() => ControlMessage::Finish,
                    Ok(()) = policies.changed() => ControlMessage::Replace(policies.borrow_and_update().clone()),
                    () = drain.is_asked_for.cancelled(), if !is_draining => {
                        is_draining = true;
                        ControlMessage::Drain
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
