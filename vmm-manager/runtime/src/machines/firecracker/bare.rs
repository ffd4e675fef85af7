//! The least that restores a jailed clone: no rules, no checks and no identity. The benchmark compares with it.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use embercell_sys::threads::blocking;
use tokio::net::UnixStream;

use super::jail::{self, Jail};
use super::snapshot::Snapshot;
use super::{Blueprint, Firecracker, Guest, Parts, Vmm, names, saving};
use crate::machines::processes::Processes;
use crate::machines::{ExpectedUse, Priority};
use crate::network;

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

/// The same with no disk.
pub struct EmptyJail {
    parts: Arc<Parts>,
    jail: Jail,
    namespace: File,
    image: PathBuf,
}

impl Firecracker {
    pub async fn empty_jail(&self, Blueprint { image, size, .. }: Blueprint) -> io::Result<EmptyJail> {
        let parts = Arc::clone(&self.parts);
        blocking(move || {
            let jail = Jail::new(&parts, size, Priority::high())?;
            Ok(EmptyJail {
                namespace: network::namespace_with_dead_tap(jail.resources.uid)?,
                parts,
                jail,
                image: image.erofs(),
            })
        })
        .await
    }

    pub async fn bare_jail(&self, blueprint: Blueprint) -> io::Result<BareJail> {
        let snapshot =
            self.snapshots.obtain(&blueprint, ExpectedUse::More).await?.ok_or(io::ErrorKind::NotFound)?;
        let parts = Arc::clone(&self.parts);
        blocking(move || {
            let mut jail = Jail::new(&parts, blueprint.size, Priority::high())?;
            snapshot.provision(&mut jail, &blueprint)?;
            Ok(BareJail {
                namespace: network::namespace_with_dead_tap(jail.resources.uid)?,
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
    /// Snapshots it, lets it run on, and restores a clone in `jail`.
    pub async fn fork(&self, EmptyJail { parts, mut jail, namespace, image }: EmptyJail) -> io::Result<Self> {
        let resources = &self.processes.resources;
        saving::snapshot(&self.processes, true).await?;
        let (root, folder) = (jail::root_of(resources), resources.folder.clone());
        let provision = move || {
            let [state, memory] = saving::NEW_FILES;
            for (from, to) in [(state, names::STATE), (memory, names::MEMORY), (names::DISK, names::DISK)] {
                std::fs::hard_link(root.join(from), folder.join(to))?;
            }
            jail.add_clone_of(&folder, &image).map(|()| jail)
        };
        let jail = blocking(provision).await?;
        saving::resume(&self.processes).await?;
        let (vmm, _) = Vmm::launch(&parts, move |_| Ok((jail, namespace))).await?;
        vmm.load().await?;
        Ok(Self { guest: vmm.guest(), processes: vmm.processes })
    }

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
        self.processes.resources.cgroup.members()
    }

    pub fn destroy(self) -> impl Future<Output = ()> {
        self.processes.resources.gone()
    }
}
