//! What the gateway knows of one sandbox.

use std::net::Ipv4Addr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use embercell_types::egress::destination::{Destination, Host, Name};
use embercell_types::egress::ledger::{Allowed, Protocol, Reason};
use embercell_types::egress::limits::Limits;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::bucket::Bucket;
use crate::synthetic_addresses::{self, SyntheticAddresses};
use crate::wire::{EgressPolicy, Report};

pub struct Sandbox {
    pub policy: watch::Sender<Arc<EgressPolicy>>,
    pub bandwidth: Bucket,
    pub lookups: Bucket,
    /// Cancelled when the guest is gone.
    pub finishing: CancellationToken,
    /// Cancelled when the guest's processes are gone, so that nothing receives any more. Cancelling
    /// `finishing` cancels this too.
    pub draining: CancellationToken,
    /// True if the guest was given time to send what its processes left. A connection that is still open
    /// after that has been cut short.
    pub was_asked_to_drain: AtomicBool,
    /// Notified when a report should be sent without waiting for the next interval.
    pub report_due: Notify,
    addresses: Mutex<SyntheticAddresses>,
    unreported: Mutex<Report>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sandbox {
    pub fn new(policy: EgressPolicy, limits: &Limits, handed_out: Vec<(Ipv4Addr, Name)>) -> Self {
        let mut addresses = SyntheticAddresses::default();
        handed_out.into_iter().for_each(|(address, name)| addresses.insert(address, name));
        let finishing = CancellationToken::new();
        Self {
            policy: watch::Sender::new(Arc::new(policy)),
            bandwidth: Bucket::new(limits.bytes_per_second),
            lookups: Bucket::new(limits.dns_queries_per_second.into()),
            draining: finishing.child_token(),
            finishing,
            was_asked_to_drain: AtomicBool::new(false),
            report_due: Notify::new(),
            addresses: Mutex::new(addresses),
            unreported: Mutex::default(),
        }
    }

    pub fn policy(&self) -> Arc<EgressPolicy> {
        Arc::clone(&self.policy.borrow())
    }

    pub fn address_for(&self, name: &Name) -> Ipv4Addr {
        let mut table = lock(&self.addresses);
        let (address, is_new) = table.address_for(name);
        if is_new {
            lock(&self.unreported).addresses.push((address, name.clone()));
            self.report_due.notify_one();
        }
        address
    }

    /// The name that `address` stands in for, or else the address itself.
    pub fn host_at(&self, address: Ipv4Addr) -> Host {
        let name = synthetic_addresses::RANGE
            .contains(&address)
            .then(|| lock(&self.addresses).name_at(address).cloned());
        name.flatten().map_or(Host::Address(address.into()), Host::Name)
    }

    pub fn deny(
        &self,
        host: impl ToString,
        protocol: Protocol,
        port: Option<u16>,
        reason: Reason,
        count: u64,
    ) {
        lock(&self.unreported).ledger.deny(&host.to_string(), protocol, port, reason, count);
    }

    pub fn refuse(&self, destination: &Destination, reason: Reason) {
        self.deny(&destination.host, Protocol::Tcp, Some(destination.port), reason, 1);
    }

    pub fn note(&self, destination: &Destination, change: impl FnOnce(&mut Allowed)) {
        let host = destination.host.to_string();
        change(lock(&self.unreported).ledger.allowed(&host, Some(destination.port)));
    }

    /// Checks a host name that a connection to `destination` carries, in its SNI or in a request. Many sites
    /// can share an address, so a connection to an IP address may carry only names that are allowed too.
    pub fn allows_name(&self, destination: &Destination, named: &str) -> bool {
        let verdict = match named.parse() {
            Ok(host) if host == destination.host => Ok(()),
            Ok(host @ Host::Name(_)) if matches!(destination.host, Host::Address(_)) => {
                self.policy().rules.check(&Destination { host, port: destination.port })
            }
            _ => Err(Reason::NameMismatch),
        };
        verdict
            .inspect_err(|reason| self.deny(named, Protocol::Tcp, Some(destination.port), *reason, 1))
            .is_ok()
    }

    pub fn note_drained(&self) {
        lock(&self.unreported).is_drained = true;
        self.report_due.notify_one();
    }

    pub fn take_report(&self) -> Report {
        std::mem::take(&mut lock(&self.unreported))
    }
}
