//! One run of a task in one sandbox: files in, the command, artifacts out.

use std::pin::pin;
use std::time::{Duration, Instant};

use embercell_policy::config::mib_to_bytes;
use embercell_policy::{Plan, Purpose};
use embercell_protocol::files::Selection;
use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::{Exit, Launch, Program, Status};
use embercell_runtime::guest::{Collection, Fault, Guest, Process, process_profile};
use embercell_sys::threads::blocking_if_there;
use embercell_types::record::{Channel, Runtime, State};
use embercell_types::time::now;
use uuid::Uuid;

use super::custody::{Custody, Stopwatch};
use super::drain::{DRAIN_LIMIT, SHORT_DRAIN_LIMIT, drain_egress};
use super::ending::Ending;
use super::folders::Manifest;
use super::live::Live;
use super::output;
use super::permits::{EgressGrant, Tokens};
use super::service::Service;
use crate::egress::EgressSession;

/// How long a guest gets to kill a command and hand over its last output. Then it is destroyed anyway.
pub const WIND_DOWN: Duration = Duration::from_secs(30);

/// Artifacts come after the timeout and after a cancel, so neither can bound them.
const COLLECTING: Duration = Duration::from_secs(15 * 60);

pub fn milliseconds(duration: Duration) -> Option<f64> {
    Some(duration.as_micros() as f64 / 1000.0)
}

pub struct Attempt<'a> {
    pub service: &'a Service,
    pub live: &'a Live,
    /// With all that was provisional in `live`'s settled.
    pub plan: &'a Plan,
    pub sandbox: &'a Guest,
    pub session: &'a EgressSession,
    pub grant: &'a EgressGrant<'a>,
}

impl Service {
    pub(super) async fn inputs_of(&self, id: Uuid) -> Result<Manifest, Fault> {
        let folders = self.folders.clone();
        Ok(blocking_if_there(folders.inputs_of(id), move |_| folders.load_inputs(id)).await?)
    }

    /// Gives a new sandbox its user, its trust and its files. The inner error says why a file was not written.
    pub(super) async fn provision(
        &self,
        sandbox: &Guest,
        id: Uuid,
        plan: &Plan,
        tokens: &Tokens,
        inputs: &Manifest,
    ) -> Result<Result<(), String>, Fault> {
        // Before the tenant's files, among which a link could lead root's writes astray.
        if let Some(stand_in) = plan.profile.stand_in() {
            sandbox.accommodate(plan.profile.user(), stand_in).await?;
        }
        if let Some(authority) = &tokens.authority {
            sandbox.trust(&authority.certificate_pem).await?;
        }
        if inputs.files.is_empty() {
            return Ok(Ok(()));
        }
        let open = |index| self.folders.open_input(id, inputs, index);
        sandbox.write_files(&plan.job.workdir, &inputs.files, open).await
    }
}

impl Attempt<'_> {
    /// `called` is when the task left the queue.
    pub async fn run(&self, called: Instant) -> Result<Ending, Fault> {
        let (job, id) = (&self.plan.job, self.live.task.borrow().id);
        let inputs = self.service.inputs_of(id).await?;
        if let Some(export) = &self.live.export
            && self.plan.profile.shape().runtime() == Runtime::Gvisor
        {
            let preserving = self.live.cancel.run_until_cancelled(export.preserve_base(self.sandbox));
            if let Some(Some(failure)) = preserving.await.transpose()? {
                return Ok(failure);
            }
        }
        let provisioning = self.service.provision(self.sandbox, id, self.plan, &self.grant.tokens, &inputs);
        if let Some(Err(why)) = self.live.cancel.run_until_cancelled(provisioning).await.transpose()? {
            return Ok(Ending::FilesNotWritten(why));
        }
        if self.live.cancel.is_cancelled() {
            return Ok(Ending::Cancelled);
        }
        let (control, outputs) = self.sandbox.client().new_process();
        let pipes = Pipes { stdin: control.stdin(), control, outputs };
        let run = Stopwatch::begin(pipes.control.id, self.sandbox.cpu_time());
        self.mark_running(run, called).await?;
        self.see_through(pipes, Stopwatch::begin(run.process, run.cpu_before), inputs, job.timeout).await
    }

    /// The agent has kept the deadline meanwhile. So it first gets the time to say how the command ended.
    pub async fn resume(&self, pipes: Pipes, run: Stopwatch) -> Result<Ending, Fault> {
        let left = self.plan.job.timeout.saturating_sub(run.elapsed());
        let id = self.live.task.borrow().id;
        self.see_through(
            pipes,
            run,
            self.service.inputs_of(id).await?,
            left.max(self.service.config().start_timeout()),
        )
        .await
    }

    async fn see_through(
        &self,
        pipes: Pipes,
        run: Stopwatch,
        inputs: Manifest,
        time_left: Duration,
    ) -> Result<Ending, Fault> {
        let (job, mut env) = (&self.plan.job, self.plan.job.env.clone());
        env.extend(self.grant.variables().into_iter().chain(inputs.env));
        let program = Program::Task { argv: job.argv.clone(), env: env.into_iter().collect() };
        let launch = Launch {
            program,
            profile: process_profile(&self.plan.profile),
            workdir: job.workdir.clone(),
            timeout: Some(job.timeout),
        };
        let mut process = pipes;
        if let Err(failure) = process.control.start_promptly(launch).await? {
            return Ok(Ending::NotLaunched(failure));
        }
        let ending = self.supervise(&mut process, time_left).await;
        let cpu =
            self.sandbox.cpu_time().zip(run.cpu_before).map(|(after, before)| after.saturating_sub(before));
        self.live.task.send_modify(|task| {
            task.timings.run_ms = milliseconds(run.elapsed());
            task.usage.cpu_ms = cpu.map(|cpu| cpu.as_millis() as u64);
            task.usage.peak_memory_mib = self.sandbox.peak_memory_mib();
        });
        if !job.artifacts.is_empty() && (ending.is_ok() || self.sandbox.ran_out_of_memory()) {
            self.collect_artifacts(&process.control).await?;
        }
        if let (Some(export), Ok(Ending::Exited(Exit { status: Status::Code(0), .. }))) =
            (&self.live.export, &ending)
        {
            process.control.kill().await?;
            match self.live.cancel.run_until_cancelled(export.receive(self.sandbox)).await.transpose()? {
                None => return Ok(Ending::Cancelled),
                Some(Some(failure)) => return Ok(failure),
                Some(None) => {}
            }
        }
        if let Ok(ending) = &ending {
            self.drain(ending).await;
        }
        ending
    }

    async fn drain(&self, ending: &Ending) {
        let drain = |limit| drain_egress(self.sandbox, self.session, limit);
        if !matches!(ending, Ending::Exited(_))
            || self.live.cancel.run_until_cancelled(drain(DRAIN_LIMIT)).await.is_none()
        {
            drain(SHORT_DRAIN_LIMIT).await;
        }
    }

    /// Stored before the command starts, so that a crash can never make it run twice.
    async fn mark_running(&self, run: Stopwatch, called: Instant) -> Result<(), Fault> {
        let mut task = self.live.current();
        // Neither a build's import nor a private service outlasts its process.
        if self.plan.purpose == Purpose::Command && self.service.ephemeral.is_none() {
            let (machine, tokens) = (self.sandbox.keep()?, self.grant.tokens.clone());
            Custody { task: task.id, attempt: task.attempt, machine, tokens, run, adoptions: 0 }
                .save(self.sandbox.folder())?;
        }
        (task.state, task.started_at) = (State::Running, Some(now()));
        task.timings.start_ms = milliseconds(called.elapsed());
        if !self
            .service
            .store
            .tasks()
            .mark_running(&task)
            .await
            .map_err(|error| Fault::Host(error.to_string()))?
        {
            return Err(Fault::Host("another node has taken it over".into()));
        }
        task.timings.start_ms = milliseconds(called.elapsed());
        self.live.task.send_replace(task);
        Ok(())
    }

    async fn supervise(
        &self,
        Pipes { control, stdin, outputs: [stdout, stderr] }: &mut Pipes,
        time_left: Duration,
    ) -> Result<Ending, Fault> {
        let (live, max_bytes) = (self.live, mib_to_bytes(self.service.config().limits.output_mib));
        let folder = self.service.folders.attempt_of(&live.task.borrow());
        let mut recording = pin!(async {
            let stdout = output::record(stdout, Channel::Stdout, &folder, max_bytes, &live.task);
            let stderr = output::record(stderr, Channel::Stderr, &folder, max_bytes, &live.task);
            tokio::try_join!(stdout, stderr).map(drop).map_err(Fault::from)
        });
        let (mut feeding, mut exit) = (pin!(live.stdin.feed(stdin)), pin!(control.exit()));
        let mut timeout = pin!(tokio::time::sleep(time_left));
        let (mut recorded, mut fed) = (false, false);
        let running = async {
            loop {
                tokio::select! {
                    biased;
                    exit = &mut exit => return exit.map(|exit| match exit.was_stopped {
                        false => Ending::Exited(exit),
                        true if live.cancel.is_cancelled() => Ending::Cancelled,
                        true => Ending::TimedOut,
                    }),
                    () = live.cancel.cancelled() => return Ok(Ending::Cancelled),
                    () = &mut timeout => return Ok(Ending::TimedOut),
                    outcome = &mut recording, if !recorded => recorded = outcome.map(|()| true)?,
                    outcome = &mut feeding, if !fed => fed = outcome.map(|()| true)?,
                }
            }
        };
        let ending = self.sandbox.patiently(running).await?;

        let wind_down = self.sandbox.guard(async {
            if !matches!(ending, Ending::Exited(_)) {
                control.kill().await?;
            }
            if recorded { Ok(()) } else { recording.await }
        });
        let late = || Err(Fault::Agent("it held back the command's last output".into()));
        let last_output = match ending {
            Ending::Exited(_) => self.sandbox.client().monitor().timeout(WIND_DOWN, wind_down).await,
            // A command that is to end gets no longer because the host is busy.
            _ => tokio::time::timeout(WIND_DOWN, wind_down).await.ok(),
        };
        match (last_output.unwrap_or_else(late), &ending) {
            (Ok(()), _) => {}
            (Err(fault), Ending::Exited(_)) => return Err(fault),
            // The host decided this ending, and nothing that the guest does can change it.
            (Err(_), _) => {
                live.task.send_modify(|task| (task.stdout.truncated, task.stderr.truncated) = (true, true))
            }
        }
        Ok(ending)
    }

    /// The command's result stands whatever the guest does here. Only the host's own failure is an error.
    async fn collect_artifacts(&self, command: &Process) -> Result<(), Fault> {
        let (job, limits) = (&self.plan.job, &self.service.config().limits);
        let selection = Selection {
            patterns: job.artifacts.clone(),
            max_files: limits.artifact_files,
            max_bytes: mib_to_bytes(limits.artifacts_mib),
        };
        let mut collection =
            Collection::new(self.service.folders.artifacts_of(&self.live.task.borrow()), selection);
        // Nothing may be left to change the files, or to meddle with the helper that reads them.
        let outcome = match command.kill().await {
            Ok(()) => {
                let collected =
                    tokio::time::timeout(COLLECTING, self.sandbox.collect(&job.workdir, &mut collection));
                collected.await.unwrap_or_else(|_| Err(Fault::Agent("its files took too long".into())))
            }
            failed => failed,
        };
        if let Err(fault) = &outcome {
            tracing::warn!(%fault, "not all artifacts were collected");
            collection.mark_incomplete();
        }
        self.live.task.send_modify(|task| {
            (task.artifacts, task.artifacts_omitted) = (collection.artifacts, collection.omitted);
        });
        outcome.or_else(|fault| if matches!(fault, Fault::Host(_)) { Err(fault) } else { Ok(()) })
    }
}

pub struct Pipes {
    pub control: Process,
    pub stdin: Writer,
    pub outputs: [Reader; 2],
}
