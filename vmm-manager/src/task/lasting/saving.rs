//! Saves a running sandbox: to pause it, or for the heirs of a fork or a snapshot.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use embercell_images::error::Doing;

use super::homes::Home;
use super::keeper::{Keeper, Run, Stage};
use super::tenure::{Answer, Phase};
use crate::audit::{Actor, Event};
use crate::host;
use crate::lasting::{SandboxRecord, SavedState};
use crate::runtime::Saved;
use crate::sandbox::{Fault, Stillness};
use crate::task::Error;
use crate::task::ending::Ending;
use crate::util::{blocking, remove_folder, sync};

impl Keeper {
    /// It keeps its image on the disk even if the name is removed, so a tenant's own counts as part of it.
    pub fn described(&self, saved: &Saved) -> SavedState {
        let (catalog, name) = (&self.service.provider.catalog, self.tenure.record.borrow().image.clone());
        let is_operators = matches!(catalog.meant_by(&name), Ok(Some(_)));
        let image_bytes = self.tenure.home.image().metadata().map_or(0, |file| file.len());
        SavedState {
            size_bytes: saved.size_bytes + if is_operators { 0 } else { image_bytes },
            has_memory: saved.has_memory(),
            versions: saved.manifest.versions.clone(),
            cpu: saved.manifest.cpu.model.clone(),
        }
    }

    /// All that can fail or take long before the guest has to stop.
    async fn make_ready(&self, run: &Run, with_memory: bool) -> Result<(), Error> {
        let (service, record, home) = (&self.service, self.current(), self.tenure.home.clone());
        self.charge(1).await?;
        // Firecracker writes all of the memory, and what is not zeros is then copied.
        let needed_mib = if with_memory { 2 * u64::from(record.resources.memory_mib) } else { 0 };
        if host::disk_for_sandboxes_mib(&service.config().state_dir) <= needed_mib {
            return Err(Error::DiskFull);
        }
        if !home.image().exists() {
            let image = run.sandbox.image().ok_or_else(|| Fault::Host("its image is gone".into()))?.clone();
            let homes = service.lasting.homes.clone();
            blocking(move || homes.give_image(&image, &home)).await?;
        }
        Ok(())
    }

    async fn charge(&self, bytes: u64) -> Result<(), Error> {
        let (service, tenant) = (&self.service, self.current().tenant);
        let quotas = service.quotas_of_tenant(&tenant).await?;
        service.allowance(&tenant, quotas).await?.take_for_saving(bytes)
    }

    /// Whatever the outcome, [`Self::carry_on`] or the run's end must follow.
    async fn save(
        &self,
        run: &Run,
        stillness: &mut Option<Stillness>,
        folder: &Path,
        with_memory: bool,
    ) -> Result<Saved, Error> {
        let record = self.current();
        let versions = record.versions.ok_or_else(|| Fault::Host("its versions are not known".into()))?;
        self.tenure.enter(Phase::InFlux);
        let stillness = stillness.insert(run.sandbox.hold_still().await?);
        let saved = run.sandbox.save(stillness, folder, record.resources, versions, with_memory).await?;
        Home::set_given_addresses(folder, &run.session.tally.given_addresses())?;
        Ok(saved)
    }

    async fn carry_on(&self, run: &Run, stillness: Option<Stillness>) {
        run.sandbox.carry_on(stillness).await;
        // Its clock stood still meanwhile. A failure that matters shows in its line.
        let _ = run.sandbox.personalize(self.id()).await;
        self.tenure.enter(Phase::Running(Arc::clone(&run.running)));
    }

    /// After a failure, it runs on as before.
    pub async fn save_for_pause(
        &self,
        run: &Run,
        with_memory: bool,
    ) -> Result<(SavedState, Option<Stillness>), Error> {
        let (mut stillness, home) = (None, self.tenure.home.clone());
        let saving = async {
            self.make_ready(run, with_memory).await?;
            let saved = self.save(run, &mut stillness, &home.saving_folder(), with_memory).await?;
            let saved = self.described(&saved);
            self.charge(saved.size_bytes).await?;
            let home = home.clone();
            blocking(move || {
                home.sync()?;
                fs::rename(home.saving_folder(), home.saved_folder()).at("make", &home.saved_folder())?;
                sync(&home.0)
            })
            .await?;
            Ok(saved)
        };
        match saving.await {
            Ok(saved) => Ok((saved, stillness)),
            Err(error) => {
                let _ = blocking(move || {
                    remove_folder(&home.saving_folder()).and(remove_folder(&home.saved_folder()))
                })
                .await;
                self.carry_on(run, stillness).await;
                Err(error)
            }
        }
    }

    pub async fn lie_down(
        &self,
        run: Run,
        (saved, _stillness): (SavedState, Option<Stillness>),
        actor: Actor,
    ) -> Stage {
        let (legacy, gone) = self.wind_up(run).await;
        if !saved.has_memory {
            self.tenure.commands.write_off(|| Ending::Cancelled);
        }
        let _ = self.service.audit_commands().await;
        let pause = |record: &mut SandboxRecord| {
            record.saved = Some(saved.clone());
            record.egress.ledger.add(legacy.ledger.clone());
            record.mark_paused();
            Some(Event::sandbox_paused(actor.clone(), record))
        };
        let is_stored = self.service.amend_surely(&self.tenure, Some(&legacy.used), pause).await;
        self.service.workers.spawn(gone);
        if is_stored { Stage::Paused } else { Stage::Over }
    }

    pub async fn bequeath(&self, run: &Run, heir: Home, with_memory: bool, answer: Answer<SavedState>) {
        if let Err(error) = self.make_ready(run, with_memory).await {
            let _ = answer.send(Err(error));
            return;
        }
        let mut stillness = None;
        let saving = async {
            self.tenure.home.share_with(&heir)?;
            let saved = self.save(run, &mut stillness, &heir.saved_folder(), with_memory).await?;
            self.tenure.commands.bequeath(&heir.commands())?;
            Ok(self.described(&saved))
        };
        let _ = answer.send(saving.await);
        self.carry_on(run, stillness).await;
    }

    /// For a paused one.
    pub fn bequeath_saved(&self, heir: &Home, with_memory: bool) -> Result<SavedState, Error> {
        self.tenure.home.share_with(heir)?;
        self.tenure.commands.bequeath(&heir.commands())?;
        let saved = heir.saved()?.ok_or_else(|| Fault::Host("its saved state is gone".into()))?;
        Ok(self.described(&if with_memory { saved } else { saved.without_memory()? }))
    }
}
