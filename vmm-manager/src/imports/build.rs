//! A build is a task like any other, whose root is brought out when its commands have succeeded.

use std::sync::Arc;

use embercell_images::progress::ImportProgress;
use embercell_images::rejection::Cause;
use embercell_policy::{Caller, ImportPlan, Purpose, Refusal};
use embercell_store::Filter;
use embercell_types::record::{State, Task, TaskError};
use embercell_types::request::TaskRequest;
use uuid::Uuid;

use crate::cluster::Routed;
use crate::error::Error;
use crate::images::{ImageService, Material};
use crate::shutdown::Shutdown;
use crate::tasks::{RootExport, Tasks};

pub struct Build {
    pub task: Uuid,
    export: Arc<RootExport>,
}

impl Build {
    pub async fn begin(
        tasks: &Arc<Tasks>,
        images: &ImageService,
        caller: &Caller,
        plan: &ImportPlan,
        request: TaskRequest,
        progress: &Arc<ImportProgress>,
    ) -> Result<Routed<Self>, Error> {
        let export =
            RootExport::create(images.image_store_of(plan.tenant.as_deref()), Arc::clone(progress)).await?;
        let purpose = if plan.tenant.is_some() { Purpose::Build } else { Purpose::CatalogBuild };
        match Arc::clone(tasks)
            .accept(caller.clone(), request, None, Some((purpose, Arc::clone(&export))))
            .await
        {
            Ok(routed) => Ok(routed.map(|task| Self { task, export })),
            Err(Error::Refused(refusal)) => Err(as_of_a_build(refusal).into()),
            Err(error) => Err(error),
        }
    }

    /// The inner error says how the build's task ended.
    pub async fn finish(
        &self,
        tasks: &Arc<Tasks>,
        caller: &Caller,
        progress: &ImportProgress,
        shutdown: &Shutdown,
    ) -> Result<Result<Material, TaskError>, Error> {
        let mut view = tasks.get(caller, self.task).await?;
        tokio::select! {
            biased;
            () = shutdown.stopping.cancelled() => return Err(Error::ShuttingDown),
            () = progress.cancel.cancelled() => {
                tasks.cancel(caller, Filter::default(), Some(self.task)).await?;
                return Err(Cause::Interrupted.because("the build was stopped").into());
            }
            () = view.until_done() => {}
        }
        let failed = |why: String| Ok(Err(TaskError::new("build_failed", why)));
        match view.current() {
            Task { state: State::Succeeded, .. } => Ok(Ok(self.export.material()?)),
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
