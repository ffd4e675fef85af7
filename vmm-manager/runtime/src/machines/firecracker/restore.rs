//! Starts a microVM from one that was saved: with its memory, or by booting its disk.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use embercell_policy::Shape;
use embercell_sys::sparse;
use embercell_types::record::Start;

use super::jail::Jail;
use super::saved::{Incompatible, Saved};
use super::{Firecracker, Parts, Vmm, boot, names};
use crate::assets::firecracker::Release;
use crate::machines::{Machine, Priority, machine};

pub struct Restore {
    pub saved: Saved,
    /// The very file that the guest had. Another import of the same image has other blocks.
    pub image: PathBuf,
    pub with_memory: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    Incompatible(#[from] Incompatible),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Firecracker {
    /// The one that saved it, if that is still installed and allowed. Otherwise the current one may try.
    fn release_for(&self, saved: &Saved) -> (Release, Option<io::Error>) {
        let (current, version) = (self.parts.release.clone(), &saved.manifest.versions.runtime);
        if current.version().to_string() == *version {
            return (current, None);
        }
        match Release::require_version(&self.assets_dir, version, self.allow_outdated) {
            Ok(release) => (release, None),
            Err(error) => (current, Some(error)),
        }
    }

    /// Also returns the version of the VMM that runs it.
    pub async fn restore_saved(
        &self,
        shape: &Shape,
        restore: Restore,
    ) -> Result<(Machine, String), RestoreError> {
        let Restore { saved, image, with_memory } = restore;
        let (release, substitution) =
            if with_memory { self.release_for(&saved) } else { (self.parts.release.clone(), None) };
        let (size, version) = (shape.size(), release.version().to_string());
        let provision = move |parts: &Parts| {
            let mut jail = Jail::new(parts, size, Priority::high())?;
            jail.release = release;
            if with_memory {
                jail.add_clone_of(&saved.folder, &image)?;
            } else {
                boot::add_system(&mut jail, parts, &image)?;
                sparse::copy(&saved.folder.join(names::DISK), &jail.create_file(names::DISK)?)?;
            }
            parts.connect(jail)
        };
        let (vmm, network) = Vmm::launch(&self.parts, provision).await?;
        if !with_memory {
            boot::boot(&vmm, size, shape.disk_rate(), false).await?;
        } else if let Err(error) = vmm.load().await {
            let cause = substitution.map_or(String::new(), |cause| format!("; {cause}"));
            return Err(match error.kind() {
                io::ErrorKind::InvalidData => Incompatible(format!("{error}{cause}")).into(),
                _ => error.into(),
            });
        }
        let (guest, start) = (
            machine::Guest::Firecracker(vmm.guest()),
            if with_memory { Start::Snapshot } else { Start::Cold },
        );
        Ok((Machine { guest, processes: vmm.processes, network: Arc::new(network), start }, version))
    }
}
