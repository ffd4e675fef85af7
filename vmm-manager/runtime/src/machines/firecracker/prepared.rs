//! A jailed VMM with its disk and its network, and the start of its guest.

use std::io;
use std::sync::Arc;

use embercell_types::record::Start;

use super::jail::Jail;
use super::snapshot::Snapshot;
use super::{Blueprint, Firecracker, Parts, Vmm, boot};
use crate::machines::processes::Processes;
use crate::machines::{ExpectedUse, Machine, Priority, machine};
use crate::network::Network;

impl Firecracker {
    pub async fn prepare(
        self: &Arc<Self>,
        blueprint: Blueprint,
        priority: Priority,
        expected_use: ExpectedUse,
    ) -> io::Result<PreparedVmm> {
        let (snapshot, owned) =
            (self.snapshots.obtain(&blueprint, expected_use).await?.map(Arc::new), blueprint.clone());
        let source = snapshot.clone();
        let provision = move |parts: &Parts| {
            let mut jail = Jail::new(parts, owned.size, priority)?;
            match source {
                Some(snapshot) => snapshot.provision(&mut jail, &owned)?,
                None => boot::provision(&mut jail, parts, &owned)?,
            }
            parts.connect(jail)
        };
        let (vmm, network) = Vmm::launch(&self.parts, provision).await?;
        Ok(PreparedVmm { firecracker: Arc::clone(self), blueprint, snapshot, vmm, network })
    }
}

pub struct PreparedVmm {
    firecracker: Arc<Firecracker>,
    blueprint: Blueprint,
    /// With none, the guest boots.
    snapshot: Option<Arc<Snapshot>>,
    vmm: Vmm,
    network: Network,
}

impl PreparedVmm {
    pub(in crate::machines) fn processes(&self) -> &Processes {
        &self.vmm.processes
    }

    pub async fn start(self) -> io::Result<Machine> {
        let (firecracker, blueprint) = (Arc::clone(&self.firecracker), self.blueprint.clone());
        let (priority, has_snapshot) = (self.processes().resources.priority.clone(), self.snapshot.is_some());
        match self.start_once().await {
            Err(error) if has_snapshot && error.kind() == io::ErrorKind::InvalidData => {
                tracing::warn!(%error, "starting again, from a sound snapshot");
                firecracker.prepare(blueprint, priority, ExpectedUse::More).await?.start_once().await
            }
            outcome => outcome,
        }
    }

    /// `InvalidData` blames the snapshot.
    async fn start_once(self) -> io::Result<Machine> {
        let Self { firecracker, blueprint, snapshot, vmm, network } = self;
        let (guest, start) = match snapshot {
            None => boot::boot(&vmm, blueprint.size, blueprint.disk_rate, false)
                .await
                .map(|()| (vmm.guest(), Start::Cold))?,
            Some(snapshot) if !snapshot.is_unchanged() => {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "the snapshot's files have changed"));
            }
            Some(snapshot) => {
                let restored = vmm.restore(Arc::clone(&snapshot)).await;
                if restored.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidData) {
                    firecracker.snapshots.condemn(&snapshot);
                }
                (restored?, Start::Snapshot)
            }
        };
        let guest = machine::Guest::Firecracker(guest);
        Ok(Machine { guest, processes: vmm.processes, network: Arc::new(network), start })
    }
}
