//! Takes the measurements for one runtime. A case and its baseline take turns, so that drift hits both.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use embercell_runtime::baseline::Baseline;
use embercell_runtime::machines::census;
use embercell_sys::host;
use embercell_types::record::{Runtime, Start};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Scale;
use super::machine::until_quiet;
use super::report::{Idle, Load, Measurements, RuntimeReport, Sample, median, mib};
use super::server::{Api, MISS, Server, Setup, WARM};

/// How long the CPU use of idle sandboxes is watched.
const IDLE_WINDOW: Duration = Duration::from_secs(5);

pub struct Cases<'a> {
    pub setup: &'a Setup,
    pub baseline: Baseline,
    pub runtime: Runtime,
    pub(super) scale: Scale,
}

impl Cases<'_> {
    /// The caller stops `server`, so that an interruption leaves nothing behind.
    pub async fn measure(&self, server: &mut Option<Server>) -> Result<RuntimeReport> {
        let Scale { samples, burst, idle } = self.scale;
        let mut found = Measurements::default();
        let usual = idle.div_ceil(10);
        let cold_sizes = samples.div_ceil(10);
        let (api, pid) = self.start(server, usual, cold_sizes).await?;
        found.usual_pool = self.watch_idle(usual, pid).await?;

        self.announce("warm, miss and cold");
        let unpooled = if self.runtime == Runtime::Firecracker { Start::Snapshot } else { Start::Cold };
        for round in 0..samples {
            found.warm.push(self.time_one(&api, WARM, Start::Pool).await?);
            found.miss.push(self.time_one(&api, MISS, unpooled).await?);
            if round % 10 == 0 {
                found.cold.push(self.time_one(&api, MISS + 1 + round / 10, Start::Cold).await?);
            }
            self.time_baselines(&mut found).await?;
        }

        self.announce("long-lived sandboxes");
        self.measure_sandboxes(&api, &mut found).await?;

        self.announce("a burst, and sustained load");
        found.burst = self.apply_load(&api, burst, burst).await?;
        for at_once in BTreeSet::from([host::cpus().div_ceil(2), host::cpus(), 4 * host::cpus()]) {
            let tasks = samples.max(2 * at_once);
            found.sustained.push(self.apply_load(&api, tasks, at_once).await?);
            if self.runtime == Runtime::Firecracker {
                until_quiet().await;
                found
                    .bare_loops
                    .push(Load::of(tasks, at_once, || self.time_bare_cycle(), async { Ok(()) }).await?);
            }
        }

        let (api, pid) = self.start(server, idle, 0).await?;
        found.large_pool = self.watch_idle(idle, pid).await?;
        for _ in 0..samples {
            found.warm_among_many.push(self.time_one(&api, WARM, Start::Pool).await?);
        }
        Ok(found.report(self.runtime))
    }

    fn announce(&self, step: &str) {
        eprintln!("{}: {step}", self.runtime);
    }

    async fn start(&self, server: &mut Option<Server>, members: u32, cold_sizes: u32) -> Result<(Api, u32)> {
        self.announce(&format!("a pool of {members}"));
        if let Some(earlier) = server.take() {
            earlier.stop().await?;
        }
        let server = server.insert(Server::start(self.setup, members, cold_sizes).await?);
        let api = server.connect().await?;
        api.until_at_rest().await?;
        Ok((api, server.pid))
    }

    async fn watch_idle(&self, members: u32, daemon: u32) -> Result<Idle> {
        let census = || census::footprints(&self.setup.config.state_dir);
        let cpu_time = |all: &[census::Footprint]| all.iter().map(|one| one.cpu_time).sum::<Duration>();
        let before = cpu_time(&census()?);
        tokio::time::sleep(IDLE_WINDOW).await;
        let mut all = census()?;
        let busy = cpu_time(&all).saturating_sub(before).div_duration_f64(IDLE_WINDOW);
        // The sandboxes after the largest ones are the pool's spares.
        all.sort_by_key(|one| std::cmp::Reverse(one.private_bytes));
        all.truncate(members as usize);
        Ok(Idle {
            sandboxes: members,
            private_mib: median(all.iter().map(|one| mib(one.private_bytes))),
            charged_mib: median(all.iter().map(|one| mib(one.charged_bytes))),
            cpu_percent: 100.0 * busy / f64::from(members),
            daemon_resident_mib: mib(host::resident_bytes(daemon)),
        })
    }

    async fn time_one(&self, api: &Api, size: u32, expected: Start) -> Result<Sample> {
        until_quiet().await;
        let (took, task) = api.time(&self.setup.task(size)).await?;
        ensure!(
            task.isolation.start == Some(expected),
            "a task did not start as its case has it: {expected}"
        );
        api.until_at_rest().await?;
        Ok(Sample::of_task(took, &task))
    }

    async fn time_baselines(&self, found: &mut Measurements) -> Result<()> {
        if self.runtime == Runtime::Gvisor {
            until_quiet().await;
            found.container.extend(self.baseline.time_container().await?.map(Sample::from));
            return Ok(());
        }
        let mut waiting = self.baseline.restore(self.baseline.jail().await?).await?;
        let jail = self.baseline.jail().await?;
        until_quiet().await;
        let began = Instant::now();
        let mut fresh = self.baseline.restore(jail).await?;
        fresh.run_command().await?;
        found.bare_restore.push(began.elapsed().into());
        fresh.vm.destroy().await;

        waiting.ping().await?;

        until_quiet().await;
        found.bare_private_mib.push(mib(waiting.vm.pids().into_iter().map(host::private_bytes).sum()));
        let began = Instant::now();
        waiting.run_command().await?;
        found.bare_command.push(began.elapsed().into());
        waiting.vm.destroy().await;
        Ok(())
    }

    async fn time_bare_cycle(&self) -> Result<Sample> {
        let began = Instant::now();
        let mut clone = self.baseline.restore(self.baseline.jail().await?).await?;
        clone.run_command().await?;
        clone.vm.destroy().await;
        Ok(began.elapsed().into())
    }

    /// The rate counts the time until the pool is as full as it was.
    async fn apply_load(&self, api: &Api, tasks: u32, at_once: u32) -> Result<Load> {
        until_quiet().await;
        let task = self.setup.task(WARM);
        let one = || async { api.time(&task).await.map(|(took, task)| Sample::of_task(took, &task)) };
        Load::of(tasks, at_once, one, api.until_at_rest()).await
    }
}

impl Load {
    async fn of<F: Future<Output = Result<Sample>>>(
        tasks: u32,
        at_once: u32,
        one: impl Fn() -> F,
        finish: impl Future<Output = Result<()>>,
    ) -> Result<Self> {
        let began = Instant::now();
        let samples =
            stream::iter(0..tasks).map(|_| one()).buffer_unordered(at_once as usize).try_collect().await?;
        finish.await?;
        Ok(Self { samples, at_once, per_second: f64::from(tasks) / began.elapsed().as_secs_f64() })
    }
}
