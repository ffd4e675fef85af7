//! A sandbox's egress record so far: what its gateways reported, and what its packet rules rejected.

use std::sync::{Arc, Mutex, Weak};

use embercell_egress::wire::EgressPolicy;
use embercell_runtime::network::{Network, Rejected};
use embercell_sys::threads::lock;
use embercell_types::egress::ledger::{Ledger, Reason};
use tokio::sync::watch;

use super::journal::{GivenAddresses, Notes};

#[derive(Clone)]
pub struct EgressCounters {
    pub(super) notes: Arc<Mutex<Notes>>,
    pub(super) network: Weak<Network>,
    pub(super) policies: watch::Receiver<EgressPolicy>,
}

impl EgressCounters {
    pub fn given_addresses(&self) -> GivenAddresses {
        lock(&self.notes).addresses.all()
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger_with(self.rejected())
    }

    /// By the packet rules alone.
    pub(super) fn rejected(&self) -> Ledger {
        let rejections = self.network.upgrade().map(|network| network.rejections());
        let (notes, mut ledger) = (lock(&self.notes), Ledger::default());
        match rejections {
            Some(Ok(rejections)) => {
                for Rejected { address, protocol, port, reason, packets } in rejections.rows {
                    let host =
                        notes.addresses.name_at(address).map_or(address.to_string(), ToString::to_string);
                    ledger.deny(&host, protocol, port, reason, packets);
                }
                ledger.truncated |= rejections.is_full;
            }
            Some(Err(error)) => {
                tracing::error!(%error, "cannot read what a sandbox's rules rejected");
                ledger.incomplete = true;
            }
            None => ledger.incomplete = true,
        }
        ledger
    }

    pub(super) fn ledger_with(&self, rejected: Ledger) -> Ledger {
        let mut ledger = lock(&self.notes).ledger.clone();
        ledger.add(rejected);
        let policy = self.policies.borrow();
        for row in &mut ledger.denied {
            // A lookup for IPv6 alone was listed, and not counted.
            row.count = row.count.max(1);
            let host = row.host.parse().ok().filter(|_| row.reason == Reason::NotRequested.to_string());
            row.allow =
                host.and_then(|host| policy.rules.suggest(&host, row.port)).map(|entry| entry.to_string());
        }
        ledger
    }
}
