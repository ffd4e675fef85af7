//! A build is a task like any other, whose root is brought out when its commands have succeeded.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};

use embercell_images::image_store::Staging;
use embercell_images::progress::ImportProgress;
use embercell_images::rejection::Cause;
use embercell_images::{Image, special_files};
use embercell_policy::{Caller, Order, Purpose, Refusal};
use embercell_runtime::guest::{ExportError, Fault, Guest};
use embercell_store::Filter;
use embercell_sys::threads::blocking;
use embercell_types::oci::Stage;
use embercell_types::record::{State, Task, TaskError};
use embercell_types::request::TaskRequest;
use uuid::Uuid;

use super::ending::Ending;
use super::{Error, Service};
use crate::library::Material;

/// Where a build's root goes, on the disk of the depot that it is for.
pub struct Export {
    file: File,
    staging: Staging,
    progress: Arc<ImportProgress>,
    /// The image that the build began with.
    base: OnceLock<Image>,
}

impl Export {
    /// Under gVisor, for before anything changes the base's files. Returns how the task ends, if it cannot go on.
    pub(super) async fn preserve_base(&self, sandbox: &Guest) -> Result<Option<Ending>, Fault> {
        let tree = sandbox.image().ok_or(io::Error::other("a build has no base"))?.tree();
        let progress = Arc::clone(&self.progress);
        let files = match blocking(move || special_files::list(&tree, &progress)).await {
            Ok(files) => files,
            Err(error) => return Ok(Some(Ending::of_import(&error.into()))),
        };
        Ok(sandbox.preserve(files).await?.err().map(|failure| build_failed(failure.message)))
    }

    /// Returns how the task ends, if that is not with its commands' success.
    pub(super) async fn receive(self: &Arc<Self>, sandbox: &Guest) -> Result<Option<Ending>, Fault> {
        let mut size = 0;
        sandbox.image().inspect(|image| _ = self.base.set((*image).clone()));
        self.progress.enter(Stage::Building);
        let store = |bytes: bytes::Bytes| {
            size += bytes.len() as u64;
            let (this, size) = (Arc::clone(self), size);
            blocking(move || {
                this.progress.check_size(size)?;
                this.progress.note_written(bytes.len() as u64, this.staging.path())?;
                (&this.file).write_all(&bytes)
            })
        };
        Ok(sandbox.export_root(store).await?.err().map(|error| match error {
            ExportError::Store(error) => Ending::of_import(&error.into()),
            ExportError::File(why) => build_failed(why),
        }))
    }
}

fn build_failed(why: String) -> Ending {
    Ending::ImportFailed { error: TaskError::new("build_failed", why), may_pass: false }
}

pub struct Build {
    pub task: Uuid,
    export: Arc<Export>,
}

impl Service {
    pub(super) async fn begin_build(
        self: &Arc<Self>,
        caller: &Caller,
        order: &Order,
        request: TaskRequest,
        progress: &Arc<ImportProgress>,
    ) -> Result<Build, Error> {
        let image_store = self.library().image_store_of(order.tenant.as_deref());
        let staging = blocking(move || image_store.stage()).await?;
        let file = tempfile::tempfile_in(staging.path())?;
        let export =
            Arc::new(Export { file, staging, progress: Arc::clone(progress), base: Default::default() });
        let purpose = if order.tenant.is_some() { Purpose::Build } else { Purpose::CatalogBuild };
        match Arc::clone(self)
            .accept(caller.clone(), request, None, Some((purpose, Arc::clone(&export))))
            .await
        {
            Ok(task) => Ok(Build { task, export }),
            Err(Error::Refused(refusal)) => Err(as_of_a_build(refusal).into()),
            Err(error) => Err(error),
        }
    }

    /// The inner error says how the build's task ended.
    pub(super) async fn finish_build(
        self: &Arc<Self>,
        caller: &Caller,
        build: &Build,
    ) -> Result<Result<Material, TaskError>, Error> {
        let (mut view, export) = (self.task(caller, build.task).await?, &build.export);
        tokio::select! {
            biased;
            () = self.stopping.cancelled() => return Err(Error::ShuttingDown),
            () = export.progress.cancel.cancelled() => {
                self.cancel(caller, Filter::default(), Some(build.task)).await?;
                return Err(Cause::Interrupted.because("the build was stopped").into());
            }
            () = view.until_done() => {}
        }
        let failed = |why: String| Ok(Err(TaskError::new("build_failed", why)));
        match view.current() {
            Task { state: State::Succeeded, .. } => {
                let base = export.base.get().cloned().ok_or(io::Error::other("a build has no base"))?;
                Ok(Ok(Material::Built(export.file.try_clone()?, base)))
            }
            Task { error: Some(error), .. } if error.code == "command_not_found" => {
                failed("the image has no /bin/sh to run the build's commands".into())
            }
            Task { error: Some(error), .. } => Ok(Err(error)),
            Task { state: State::Failed, exit_code: Some(code), .. } => {
                failed(format!("a command of the build exited with {code}"))
            }
            Task { state, .. } => failed(format!("the build's task ended as {state}")),
        }
    }
}

/// The caller wrote no task, so a refusal must name the field that it did write.
fn as_of_a_build(refusal: Refusal) -> Refusal {
    let moved = |field: String| match field.as_str() {
        "workdir" => "config.workdir".to_owned(),
        _ if field.starts_with("command") => "build.commands".to_owned(),
        _ => format!("build.{field}"),
    };
    match refusal {
        Refusal::Invalid { field, problem } => Refusal::Invalid { field: moved(field), problem },
        Refusal::EgressNotAllowed { field, entry, why } => {
            Refusal::EgressNotAllowed { field: moved(field), entry, why }
        }
        Refusal::RootNotAllowed => Refusal::BuildNeedsRoot,
        other => other,
    }
}
