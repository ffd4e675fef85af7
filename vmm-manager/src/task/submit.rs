//! Accepts a task. Once that is acknowledged, the task and its inputs are on disk.

use std::sync::Arc;

use embercell_images::digest;
use uuid::Uuid;

use super::{Error, Service, TaskView};
use crate::config::mib_to_bytes;
use crate::policy::{self, Caller, Content, Inputs, Plan, Refusal};
use crate::record::{State, Task};
use crate::request::TaskRequest;
use crate::store::Idempotency;
use crate::util::{blocking, now, remove_folder};

impl Service {
    pub async fn submit(
        self: &Arc<Self>,
        caller: &Caller,
        request: TaskRequest,
        idempotency_key: Option<String>,
    ) -> Result<TaskView, Error> {
        let (service, owner) = (Arc::clone(self), caller.clone());
        // On a task of its own, so that a caller who hangs up cannot leave it stored but not started.
        let accepting =
            self.workers.spawn(async move { service.accept(owner, request, idempotency_key).await });
        self.task(caller, accepting.await.map_err(std::io::Error::from)??).await
    }

    async fn accept(
        self: Arc<Self>,
        caller: Caller,
        request: TaskRequest,
        key: Option<String>,
    ) -> Result<Uuid, Error> {
        let idempotency = key.map(|key| {
            let request_sha256 = digest::of_bytes([key.as_bytes(), &canonical(&request)].concat());
            Idempotency { key, request_sha256 }
        });
        if let Some(id) = self.made_before(&caller, idempotency.as_ref()).await? {
            return Ok(id);
        }
        let image = policy::image_name(&request, &self.config).to_owned();
        let (plan, inputs) = self.admit(request)?;
        self.check_uploads(&caller, &inputs).await?;
        if self.stopping.is_cancelled() {
            return Err(Error::ShuttingDown);
        }
        if self.queue.waiting() >= self.config.capacity.queued_tasks as usize {
            return Err(Error::QueueFull);
        }

        let task = queued_task(&plan, image);
        let (id, folders, stdin_open) = (task.id, self.folders.clone(), plan.job.stdin_open);
        let keep = async {
            blocking(move || folders.save_inputs(id, inputs, stdin_open)).await?;
            let live = self.enliven(caller.clone(), task.clone(), plan)?;
            let _handover = self.handover.lock().await;
            let is_new = self.store.insert_task(&caller, &task, &live.plan, idempotency.as_ref()).await?;
            Ok::<_, Error>(is_new.then(|| self.adopt(live)))
        };
        match keep.await {
            Ok(Some(())) => Ok(id),
            // It failed, or a twin of this request came first.
            not_kept => {
                let folder = self.folders.inputs_of(id);
                blocking(move || remove_folder(&folder)).await?;
                not_kept?;
                self.made_before(&caller, idempotency.as_ref()).await?.ok_or(Error::NotFound("task"))
            }
        }
    }

    async fn made_before(
        &self,
        caller: &Caller,
        idempotency: Option<&Idempotency>,
    ) -> Result<Option<Uuid>, Error> {
        let Some(Idempotency { key, request_sha256 }) = idempotency else { return Ok(None) };
        match self.store.task_made_with(caller, key).await? {
            Some((_, earlier)) if earlier != *request_sha256 => Err(Error::IdempotencyKeyReused),
            found => Ok(found.map(|(id, _)| id)),
        }
    }

    async fn check_uploads(&self, caller: &Caller, inputs: &Inputs) -> Result<(), Error> {
        let (mut total, limit_mib) = (0, self.config.limits.input_mib);
        for content in inputs.contents() {
            total += match content {
                Content::Inline(bytes) => bytes.len() as u64,
                Content::Upload { id, field } => {
                    let upload = self.store.upload(caller, *id).await?;
                    upload
                        .ok_or_else(|| Refusal::invalid(field, "there is no such upload, or it expired"))?
                        .size_bytes
                }
            };
        }
        if total > mib_to_bytes(limit_mib) { Err(Error::InputTooLarge { limit_mib }) } else { Ok(()) }
    }
}

/// The same for requests that mean the same, in this release and in one that has more fields.
fn canonical(request: &TaskRequest) -> Vec<u8> {
    fn drop_nulls(value: &mut serde_json::Value) {
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        } else if let Some(items) = value.as_array_mut() {
            items.iter_mut().for_each(drop_nulls);
        }
    }
    let mut value = serde_json::json!(request);
    drop_nulls(&mut value);
    value.to_string().into_bytes()
}

fn queued_task(Plan { profile, job }: &Plan, image: String) -> Task {
    let fractional =
        serde_json::Number::from_f64(job.timeout.as_secs_f64()).filter(|_| job.timeout.subsec_nanos() > 0);
    Task {
        id: Uuid::now_v7(),
        state: State::Queued,
        done: false,
        exit_code: None,
        signal: None,
        attempt: 1,
        error: None,
        command: job.argv.clone(),
        image,
        labels: job.labels.clone(),
        timeout_seconds: fractional.unwrap_or(job.timeout.as_secs().into()),
        resources: profile.size(),
        created_at: now(),
        started_at: None,
        ended_at: None,
        stdout: Default::default(),
        stderr: Default::default(),
        artifacts: Vec::new(),
        artifacts_omitted: Vec::new(),
        isolation: profile.isolation(),
        egress: Default::default(),
        timings: Default::default(),
        usage: Default::default(),
    }
}
