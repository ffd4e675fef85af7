//! Measures sandboxes: a command in a running sandbox, and a fork.

use std::time::Instant;

use anyhow::{Result, ensure};
use embercell_types::record::{Page, Runtime, State};
use embercell_types::request::TaskRequest;
use embercell_types::sandbox::{CommandRecord, SandboxRecord, SandboxRequest};
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use uuid::Uuid;

use super::cases::Cases;
use super::machine::until_quiet;
use super::report::{Measurements, Sample};
use super::server::{Api, WARM};

impl Api {
    async fn post<T: DeserializeOwned>(&self, route: &[&str], body: &impl Serialize) -> Result<T> {
        let request = self.0.request(Method::POST, route).query(&[("wait", 600)]).json(body);
        Ok(self.0.send_without_deadline(request).await?.json().await?)
    }

    async fn run_in(&self, sandbox: Uuid, task: &TaskRequest) -> Result<()> {
        let route = ["sandboxes", &sandbox.to_string(), "commands"];
        let command: CommandRecord = self.post(&route, &json!({"command": task.command})).await?;
        ensure!(command.state == State::Succeeded, "a command ended as {}", command.state);
        Ok(())
    }

    async fn delete(&self, sandbox: Uuid) -> Result<()> {
        self.0.send(self.0.request(Method::DELETE, &["sandboxes", &sandbox.to_string()])).await.map(drop)
    }
}

async fn timed<E>(work: impl Future<Output = Result<(), E>>) -> Result<Sample, E> {
    until_quiet().await;
    let began = Instant::now();
    work.await.map(|()| began.elapsed().into())
}

impl Cases<'_> {
    pub async fn measure_sandboxes(&self, api: &Api, found: &mut Measurements) -> Result<()> {
        let task = self.setup.task(WARM);
        let baseline = &self.baseline;
        let request = SandboxRequest {
            tier: task.tier,
            resources: task.resources.clone(),
            ..SandboxRequest::default()
        };
        let id = api.post::<SandboxRecord>(&["sandboxes"], &request).await?.id;
        // The first command is a warm-up, for the case and for its baseline.
        api.run_in(id, &task).await?;
        if self.runtime == Runtime::Gvisor {
            let bare = baseline.sandbox().await?;
            baseline.run_command_in(&bare).await?;
            for _ in 0..self.scale.samples {
                found.live_command.push(timed(api.run_in(id, &task)).await?);
                found.bare_round_trip.push(timed(baseline.run_command_in(&bare)).await?);
            }
            bare.destroy().await;
        } else {
            let mut bare = baseline.restore(baseline.jail().await?).await?;
            bare.run_command().await?;
            for _ in 0..self.scale.samples {
                found.live_command.push(timed(api.run_in(id, &task)).await?);
                found.bare_round_trip.push(timed(bare.run_command()).await?);
            }
            bare.vm.destroy().await;
        }
        api.delete(id).await?;
        api.until_at_rest().await?;
        if self.runtime == Runtime::Firecracker {
            for _ in 0..self.scale.samples.div_ceil(10) {
                self.time_forks(api, &request, &task, found).await?;
            }
        }
        Ok(())
    }

    /// Each fork has a new parent that has run one command, because a second snapshot of a guest is quicker.
    async fn time_forks(
        &self,
        api: &Api,
        request: &SandboxRequest,
        task: &TaskRequest,
        found: &mut Measurements,
    ) -> Result<()> {
        let parent = api.post::<SandboxRecord>(&["sandboxes"], request).await?.id;
        api.run_in(parent, task).await?;
        let mut made = vec![parent];
        let forking = async {
            let children: Page<SandboxRecord> =
                api.post(&["sandboxes", &parent.to_string(), "fork"], &json!({})).await?;
            made.extend(children.items.iter().map(|child| child.id));
            api.run_in(made[made.len() - 1], task).await
        };
        found.fork.push(timed(forking).await?);
        for id in made {
            api.delete(id).await?;
        }
        api.until_at_rest().await?;

        let baseline = &self.baseline;
        let mut pair = None;
        let mut parent = baseline.restore(baseline.jail().await?).await?;
        let jail = baseline.empty_jail().await?;
        parent.run_command().await?;
        let forking = async { pair.insert(baseline.fork(parent, jail).await?).1.run_command().await };
        found.bare_fork.push(timed(forking).await?);
        if let Some((parent, child)) = pair {
            tokio::join!(parent.destroy(), child.vm.destroy());
        }
        Ok(())
    }
}
