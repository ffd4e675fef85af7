//! Moves a task's files between `state_dir` and the bucket. What a node has under `state_dir` is only a copy.

use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use embercell_policy::{Plan, SharedInput};
use embercell_runtime::guest::Fault;
use embercell_sys::threads::blocking;
use embercell_types::record::{Channel, Task};
use futures_util::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use super::Fleet;
use crate::task::folders::{Folders, MANIFEST, STDIN};
use crate::task::live::Live;
use crate::task::{Error, Service};

const AT_ONCE: usize = 8;

/// The key and the path of each file of a task that is done. Output that is all in its preview needs no object.
pub fn result_files(folders: &Folders, task: &Task) -> Vec<(String, PathBuf)> {
    let outputs = [Channel::Stdout, Channel::Stderr].into_iter();
    let outputs = outputs.filter(|channel| {
        task.output(*channel).exact_start().len() as u64 != task.output(*channel).size_bytes
    });
    let names = outputs
        .map(|channel| channel.to_string())
        .chain((0..task.artifacts.len()).map(|index| format!("artifacts/{index}")));
    names
        .map(|name| (Fleet::result_key(task.id, task.attempt, &name), folders.attempt_of(task).join(name)))
        .collect()
}

impl Fleet {
    pub fn result_key(task: Uuid, attempt: u32, name: &str) -> String {
        format!("tasks/{task}/{attempt}/{name}")
    }

    async fn put_all(&self, files: Vec<(String, PathBuf)>) -> io::Result<()> {
        let put = |(key, path): (String, PathBuf)| async move { self.bucket.put_file(&key, &path).await };
        stream::iter(files).map(put).buffer_unordered(AT_ONCE).try_collect().await
    }
}

impl Service {
    /// Uploads are there already.
    pub(in crate::task) async fn share_inputs(&self, task: Uuid, inputs: &[SharedInput]) -> io::Result<()> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        let own = inputs.iter().filter(|input| input.upload.is_none());
        let files = own.map(|input| {
            (format!("inputs/{task}/{}", input.name), self.folders.inputs_of(task).join(&input.name))
        });
        fleet.put_all(files.collect()).await
    }

    /// Completes the input folder with what this node lacks.
    pub(in crate::task) async fn gather_inputs(&self, task: Uuid, inputs: &[SharedInput]) -> io::Result<()> {
        for SharedInput { name, upload } in inputs {
            let path = self.folders.inputs_of(task).join(name);
            match (&self.fleet, upload) {
                (Some(fleet), None) => fleet.bucket.fetch(&format!("inputs/{task}/{name}"), &path).await?,
                (Some(_), Some(upload)) if !path.exists() => self.fetch_upload(*upload).await?,
                _ => {}
            }
        }
        let (folders, inputs) = (self.folders.clone(), inputs.to_vec());
        blocking(move || folders.link_uploads(task, &inputs)).await
    }

    pub(in crate::task) async fn fetch_upload(&self, id: Uuid) -> io::Result<()> {
        let (Some(fleet), path) = (&self.fleet, self.folders.upload(id)) else { return Ok(()) };
        // Its age is what gets a copy swept.
        let _ = std::fs::File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        fleet.bucket.fetch(&format!("uploads/{id}"), &path).await
    }

    /// Returns once the task's inputs are on this node.
    pub(in crate::task) async fn until_inputs_are_here(&self, live: &Live) -> io::Result<()> {
        let gather = || async {
            let (id, inputs) = (live.task.borrow().id, &live.plan.shared_inputs);
            match inputs.is_empty() {
                true => Ok(()),
                false => self.gather_inputs(id, inputs).await.and_then(|()| live.stdin.look_again()),
            }
        };
        live.has_inputs.get_or_try_init(gather).await.map(drop)
    }

    /// For a task that ends on a node where it never ran.
    pub(in crate::task) async fn gather_for_receipt(&self, live: &Live) -> Result<(), Error> {
        let inputs =
            live.plan.shared_inputs.iter().filter(|input| [MANIFEST, STDIN].contains(&input.name.as_str()));
        let (id, inputs) = (live.task.borrow().id, Vec::from_iter(inputs.cloned()));
        if live.has_inputs.initialized() || inputs.is_empty() {
            return Ok(());
        }
        Ok(self.gather_inputs(id, &inputs).await.and_then(|()| live.stdin.look_again())?)
    }

    /// All that a task needs before it can start, if another node admitted it. Returns false if the bucket is
    /// away, and another node might do better.
    pub(in crate::task) async fn gather_for(&self, live: &Live) -> Result<bool, Fault> {
        let gathered = match live.plan.is_movable() {
            true => self.note_outage(self.try_to_gather_for(live).await),
            false => self.despite_outages(|| self.try_to_gather_for(live)).await,
        };
        match gathered {
            Ok(()) => Ok(true),
            Err(Error::Outage(_)) => Ok(false),
            Err(error) => {
                // The cause names the bucket.
                tracing::error!(%error, "cannot fetch what a task needs");
                Err(Fault::Host(
                    "its image or its inputs could not be fetched; the server's log says why".into(),
                ))
            }
        }
    }

    async fn try_to_gather_for(&self, live: &Live) -> Result<(), Error> {
        let image = async {
            if live.plan.pull.is_none() && live.image.get().is_none() {
                let image = self.library().fetch_any(live.plan.profile.shape().image_digest()).await?;
                image.map(|image| live.image.get_or_init(|| image));
            }
            Ok(())
        };
        let inputs = async { Ok::<_, Error>(self.until_inputs_are_here(live).await?) };
        tokio::try_join!(image, inputs).map(drop)
    }

    pub(in crate::task) async fn share_results(&self, task: &Task) -> Result<(), Error> {
        let Some(fleet) = self.fleet.as_ref().filter(|_| task.done) else { return Ok(()) };
        Ok(fleet.put_all(result_files(&self.folders, task)).await?)
    }

    /// What is left is swept later.
    pub(in crate::task) async fn erase_shared_inputs(&self, task: Uuid, plan: &Plan) {
        let Some(fleet) = &self.fleet else { return };
        for input in plan.shared_inputs.iter().filter(|input| input.upload.is_none()) {
            let key = format!("inputs/{task}/{}", input.name);
            if let Err(error) = fleet.bucket.remove(&key).await {
                return tracing::warn!(%error, "cannot yet erase a task's inputs from the bucket");
            }
        }
    }

    pub(in crate::task) async fn erase_shared_results(&self, tasks: &[Uuid]) -> io::Result<()> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        let erase = |task: Uuid| async move { fleet.bucket.remove_folder(&format!("tasks/{task}")).await };
        stream::iter(tasks.to_vec()).map(erase).buffer_unordered(AT_ONCE).try_collect().await
    }
}
