//! Saves a running sandbox: to pause it, or for the heirs of a fork or a snapshot.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use embercell_runtime::guest::{Fault, Frozen};
use embercell_runtime::machines::Checkpoint;
use embercell_store::audit::{Actor, Event};
use embercell_sys::error::Doing;
use embercell_sys::files::{remove_folder, sync};
use embercell_sys::threads::blocking;
use embercell_types::sandbox::{SandboxRecord, SandboxState, SavedState};

use super::dirs::SandboxDir;
use super::handle::{Answer, Phase};
use super::keeper::{Driver, Run, Stage};
use crate::task::Error;
use crate::task::disk::DiskReservation;
use crate::task::ending::Ending;
use crate::task::quotas::Allowance;

/// The host's disk for a save.
struct Space {
    _reservation: DiskReservation,
    /// The saved state fits only in place of what the sandbox's own disk has not used.
    needs_unwritten_disk: bool,
}

/// A pause that is on disk, and not yet on record.
pub struct Pause {
    saved: SavedState,
    _frozen: Option<Frozen>,
    /// Until it is on record, so that pauses at the same moment cannot pass the quota together.
    _allowance: Allowance,
}

impl Driver {
    /// It keeps its image on the disk even if the name is removed, so a tenant's own counts as part of it.
    pub fn described(&self, saved: &Checkpoint) -> SavedState {
        let (catalog, name) = (&self.service.provider.catalog, self.handle.record.borrow().image.clone());
        let is_operators = matches!(catalog.meant_by(&name), Ok(Some(_)));
        let image_bytes = self.handle.dir.image().metadata().map_or(0, |file| file.len());
        SavedState {
            size_bytes: saved.size_bytes + if is_operators { 0 } else { image_bytes },
            has_memory: saved.has_memory(),
            versions: saved.manifest.versions.clone(),
            cpu: saved.manifest.cpu.model.clone(),
        }
    }

    async fn reserve_space(&self, run: &Run, with_memory: bool, is_pause: bool) -> Result<Space, Error> {
        let (disk, size, written_mib) =
            (&self.service.disk, self.current().resources, run.sandbox.disk_written_mib().await?);
        // Firecracker writes all of the memory, and what is not zeros is then copied. So is the disk.
        let needed_mib = written_mib + if with_memory { 2 * u64::from(size.memory_mib) } else { 0 };
        let space = |needs_unwritten_disk| move |_reservation| Space { _reservation, needs_unwritten_disk };
        match disk.reserve_for_saving(needed_mib).await {
            Err(Error::DiskFull) if is_pause => {
                let unwritten_mib = run.reservation.allocated_disk_mib().saturating_sub(written_mib);
                disk.reserve_for_saving(needed_mib.saturating_sub(unwritten_mib)).await.map(space(true))
            }
            outcome => outcome.map(space(false)),
        }
    }

    /// All that can fail or take long before the guest has to stop.
    async fn make_ready(&self, run: &Run, with_memory: bool, is_pause: bool) -> Result<Space, Error> {
        let (service, dir) = (&self.service, self.handle.dir.clone());
        self.charge(1).await?;
        let space = tokio::select! {
            space = self.reserve_space(run, with_memory, is_pause) => space?,
            () = self.handle.stop.cancelled() => return Err(Error::NotRunning(SandboxState::Stopped)),
            () = service.stopping.cancelled() => return Err(Error::ShuttingDown),
        };
        if !dir.image().exists() {
            let image = run.sandbox.image().ok_or_else(|| Fault::Host("its image is gone".into()))?.clone();
            let dirs = service.lasting.dirs.clone();
            blocking(move || dirs.give_image(&image, &dir)).await?;
        }
        Ok(space)
    }

    async fn charge(&self, bytes: u64) -> Result<Allowance, Error> {
        let (service, tenant) = (&self.service, self.current().tenant);
        let quotas = service.quotas_of_tenant(&tenant).await?;
        let mut allowance = service.allowance(&tenant, quotas).await?;
        allowance.take_for_saving(bytes).map(|()| allowance)
    }

    /// Whatever the outcome, [`Self::resume`] or the run's end must follow.
    async fn save(
        &self,
        run: &Run,
        space: &Space,
        frozen: &mut Option<Frozen>,
        folder: &Path,
        with_memory: bool,
    ) -> Result<Checkpoint, Error> {
        let record = self.current();
        let versions = record.versions.ok_or_else(|| Fault::Host("its versions are not known".into()))?;
        self.handle.enter(Phase::InFlux);
        // It may have been held.
        run.sandbox.set_frozen(false);
        let frozen = frozen.insert(run.sandbox.freeze().await?);
        if space.needs_unwritten_disk {
            run.reservation.mark_long_lived(0);
            run.sandbox.release_unwritten_disk(frozen).await?;
        }
        let saved = run.sandbox.save(frozen, folder, record.resources, versions, with_memory).await?;
        SandboxDir::set_given_addresses(folder, &run.session.tally.given_addresses())?;
        Ok(saved)
    }

    async fn resume(&self, run: &Run, frozen: Option<Frozen>) {
        run.sandbox.resume(frozen).await;
        // Its clock stood still meanwhile. A failure that matters shows in its line.
        let _ = run.sandbox.personalize(self.id()).await;
        self.handle.enter(Phase::Running(Arc::clone(&run.running)));
    }

    /// After a failure, it runs on as before.
    pub async fn save_for_pause(&self, run: &Run, with_memory: bool) -> Result<Pause, Error> {
        let space = self.make_ready(run, with_memory, true).await.inspect_err(|_| {
            // An idle one has turned calls away already.
            if !self.current().is_held() {
                self.handle.enter(Phase::Running(Arc::clone(&run.running)));
            }
        })?;
        let (mut frozen, dir) = (None, self.handle.dir.clone());
        let saving = async {
            let saved = self.save(run, &space, &mut frozen, &dir.saving_folder(), with_memory).await?;
            let saved = self.described(&saved);
            let allowance = self.charge(saved.size_bytes).await?;
            let dir = dir.clone();
            blocking(move || {
                dir.sync()?;
                fs::rename(dir.saving_folder(), dir.saved_folder()).at("make", &dir.saved_folder())?;
                sync(&dir.0)
            })
            .await?;
            Ok((saved, allowance))
        };
        match saving.await {
            Ok((saved, _allowance)) => Ok(Pause { saved, _frozen: frozen, _allowance }),
            Err(error) => {
                let _ = blocking(move || {
                    remove_folder(&dir.saving_folder()).and(remove_folder(&dir.saved_folder()))
                })
                .await;
                if space.needs_unwritten_disk {
                    self.allocate_disk_if_possible(run).await;
                }
                self.resume(run, frozen).await;
                Err(error)
            }
        }
    }

    pub async fn finish_pause(
        &self,
        run: Run,
        Pause { saved, _frozen, _allowance }: Pause,
        actor: Actor,
    ) -> Stage {
        let (final_usage, gone) = self.wind_up(run).await;
        if !saved.has_memory {
            self.handle.commands.write_off(|| Ending::Cancelled);
        }
        let _ = self.service.audit_commands().await;
        let pause = |record: &mut SandboxRecord| {
            (record.saved, record.error) = (Some(saved.clone()), None);
            record.egress.ledger.add(final_usage.ledger.clone());
            record.mark_paused();
            Some(Event::sandbox_paused(actor.clone(), record))
        };
        let is_stored = self.service.update_with_retry(&self.handle, Some(&final_usage.used), pause).await;
        self.service.workers.spawn(gone);
        if is_stored { Stage::Paused } else { Stage::Over }
    }

    pub async fn checkpoint_to(
        &self,
        run: &Run,
        clone: SandboxDir,
        with_memory: bool,
        answer: Answer<SavedState>,
    ) {
        let space = match self.make_ready(run, with_memory, false).await {
            Ok(space) => space,
            Err(error) => return drop(answer.send(Err(error))),
        };
        let mut frozen = None;
        let saving = async {
            self.handle.dir.share_with(&clone)?;
            let saved = self.save(run, &space, &mut frozen, &clone.saved_folder(), with_memory).await?;
            self.handle.commands.checkpoint_to(&clone.commands())?;
            Ok(self.described(&saved))
        };
        let _ = answer.send(saving.await);
        self.resume(run, frozen).await;
    }

    /// For a paused one.
    pub fn link_checkpoint_to(&self, clone: &SandboxDir, with_memory: bool) -> Result<SavedState, Error> {
        self.handle.dir.share_with(clone)?;
        self.handle.commands.checkpoint_to(&clone.commands())?;
        let saved = clone.saved()?.ok_or_else(|| Fault::Host("its saved state is gone".into()))?;
        Ok(self.described(&if with_memory { saved } else { saved.without_memory()? }))
    }
}
