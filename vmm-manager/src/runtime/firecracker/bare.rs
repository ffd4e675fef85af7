//! The least that restores a jailed clone: no rules, no checks and no identity. The benchmark compares with it.

use std::fs::File;
use std::io;
use std::sync::Arc;

use tokio::net::UnixStream;

use super::jail::Jail;
use super::snapshot::Snapshot;
use super::{Blueprint, Firecracker, Guest, Parts, Vmm};
use crate::network;
use crate::runtime::machine::Processes;
use crate::runtime::{Outlook, Priority};
use crate::util::blocking;

/// A disk, and a namespace with a tap that is down.
pub struct BareJail {
    parts: Arc<Parts>,
    snapshot: Snapshot,
    jail: Jail,
    namespace: File,
}

/// Dropping it destroys it.
pub struct BareVm {
    processes: Processes,
    guest: Guest,
}

impl Firecracker {
    pub async fn bare_jail(&self, blueprint: Blueprint) -> io::Result<BareJail> {
        let snapshot =
            self.snapshots.obtain(&blueprint, Outlook::More).await?.ok_or(io::ErrorKind::NotFound)?;
        let parts = Arc::clone(&self.parts);
        blocking(move || {
            let mut jail = Jail::new(&parts, blueprint.size, Priority::high())?;
            snapshot.furnish(&mut jail, &blueprint)?;
            Ok(BareJail {
                namespace: network::namespace_with_dead_tap(jail.site.uid)?,
                parts,
                snapshot,
                jail,
            })
        })
        .await
    }
}

impl BareJail {
    /// Runs the jailer, and loads the snapshot.
    pub async fn restore(self) -> io::Result<BareVm> {
        let Self { parts, snapshot, jail, namespace } = self;
        let (vmm, _) = Vmm::launch(&parts, move |_| Ok((jail, namespace))).await?;
        Ok(BareVm { guest: vmm.restore(Arc::new(snapshot)).await?, processes: vmm.processes })
    }
}

impl BareVm {
    pub async fn dial(&self) -> io::Result<UnixStream> {
        self.guest.dial().await
    }

    pub async fn until_reset(&self) {
        self.processes.until_reset().await;
    }

    pub async fn within_deadline<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.processes.within_deadline(work).await
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.site.cgroup.members()
    }

    pub fn destroy(self) -> impl Future<Output = ()> {
        self.processes.site.gone()
    }
}
