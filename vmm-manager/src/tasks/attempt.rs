//! One run of a task in one instance: files in, the command, artifacts out.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use embercell_policy::config::{Current, mib_to_bytes};
use embercell_policy::{Plan, Purpose};
use embercell_protocol::files::Selection;
use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::{Exit, Launch, Program, Status};
use embercell_runtime::guest::{Collection, Fault, Process, process_profile};
use embercell_store::Store;
use embercell_types::record::{Channel, Runtime, State};
use embercell_types::time::now;
use tokio::time::Instant;

use super::live::Live;
use super::recording::record;
use crate::folders::{Folders, Manifest};
use crate::instance::{DRAIN_LIMIT, Ending, Instance, WIND_DOWN};

/// Artifacts come after the timeout and after a cancel, so neither can bound them.
const COLLECTING: Duration = Duration::from_secs(15 * 60);

/// How long the last bytes that a cancelled or timed-out command sent get to leave.
const SHORT_DRAIN_LIMIT: Duration = Duration::from_secs(1);

pub fn milliseconds(duration: Duration) -> Option<f64> {
    Some(duration.as_micros() as f64 / 1000.0)
}

pub struct Attempt<'a> {
    pub config: &'a Current,
    pub store: &'a Store,
    pub folders: &'a Folders,
    pub live: &'a Live,
    /// The task's plan, with its image's user and working folder.
    pub plan: &'a Plan,
    pub instance: &'a mut Instance,
}

impl Attempt<'_> {
    /// `granted_at` is when the task left the queue.
    pub async fn run(self, granted_at: Instant) -> Result<Ending, Fault> {
        let inputs = self.folders.load_inputs(self.live.id()).await?;
        if let Some(export) = &self.live.export
            && self.plan.profile.shape().runtime() == Runtime::Gvisor
        {
            let preserving = self.live.cancel.run_until_cancelled(export.preserve_base(&self.instance.guest));
            if let Some(Some(failure)) = preserving.await.transpose()? {
                return Ok(failure);
            }
        }
        let provisioning = self.instance.provision(self.plan, self.folders, &inputs);
        if let Some(Err(ending)) = self.live.cancel.run_until_cancelled(provisioning).await {
            return Ok(ending);
        }
        if self.live.cancel.is_cancelled() {
            return Ok(Ending::Cancelled);
        }

        let (control, outputs) = self.instance.guest.client().new_process();
        let pipes = Pipes { stdin: control.stdin(), control, outputs };
        self.instance.begin_run(pipes.control.id);
        self.mark_running(granted_at).await?;
        self.instance.restart_clock();
        self.run_command(pipes, inputs, self.plan.job.timeout).await
    }

    /// The agent has kept the deadline meanwhile, so it first gets the time to say how the command ended.
    pub async fn resume(self, pipes: Pipes) -> Result<Ending, Fault> {
        let (elapsed, _) = self.instance.usage();
        let time_left = self.plan.job.timeout.saturating_sub(elapsed).max(self.config.get().start_timeout());
        self.run_command(pipes, self.folders.load_inputs(self.live.id()).await?, time_left).await
    }

    async fn run_command(
        &self,
        mut process: Pipes,
        inputs: Manifest,
        time_left: Duration,
    ) -> Result<Ending, Fault> {
        let job = &self.plan.job;
        let mut env = BTreeMap::clone(&job.env);
        env.extend(self.instance.tokens().variables(&self.plan.access.secrets).into_iter().chain(inputs.env));
        let program = Program::Task { argv: job.argv.clone(), env: env.into_iter().collect() };
        let launch = Launch {
            program,
            profile: process_profile(&self.plan.profile),
            workdir: job.workdir.clone(),
            timeout: Some(job.timeout),
        };

        if let Err(failure) = process.control.start_promptly(launch).await? {
            return Ok(Ending::NotLaunched(failure));
        }
        let ending = self.supervise(&mut process, time_left).await;
        let (run_time, usage) = self.instance.usage();
        self.live
            .task
            .send_modify(|task| (task.timings.run_ms, task.usage) = (milliseconds(run_time), usage));
        if !job.artifacts.is_empty() && (ending.is_ok() || self.instance.guest.ran_out_of_memory()) {
            self.collect_artifacts(&process.control).await?;
        }
        if let (Some(export), Ok(Ending::Exited(Exit { status: Status::Code(0), .. }))) =
            (&self.live.export, &ending)
        {
            process.control.kill().await?;
            match self
                .live
                .cancel
                .run_until_cancelled(export.receive(&self.instance.guest))
                .await
                .transpose()?
            {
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
        let drain = |limit| self.instance.drain_egress(limit);
        if !matches!(ending, Ending::Exited(_))
            || self.live.cancel.run_until_cancelled(drain(DRAIN_LIMIT)).await.is_none()
        {
            drain(SHORT_DRAIN_LIMIT).await;
        }
    }

    /// Stored before the command starts, so that a crash can never make it run twice.
    async fn mark_running(&self, granted_at: Instant) -> Result<(), Fault> {
        let mut task = self.live.current();
        // A build's import does not outlast the daemon, so its task is never left to the next one.
        if self.plan.purpose == Purpose::Command {
            self.instance.save_reattach_record(task.attempt).await?;
        }
        (task.state, task.started_at) = (State::Running, Some(now()));
        task.timings.start_ms = milliseconds(granted_at.elapsed());
        if !self.store.tasks().mark_running(&task).await.map_err(|error| Fault::Host(error.to_string()))? {
            return Err(Fault::Host("another node has taken it over".into()));
        }
        task.timings.start_ms = milliseconds(granted_at.elapsed());
        self.live.task.send_replace(task);
        Ok(())
    }

    async fn supervise(
        &self,
        Pipes { control, stdin, outputs: [stdout, stderr] }: &mut Pipes,
        time_left: Duration,
    ) -> Result<Ending, Fault> {
        let live = self.live;
        let max_bytes = mib_to_bytes(self.config.get().limits.output_mib);
        let attempt = live.task.borrow().attempt;
        let log = |channel| self.folders.output_of(live.id(), attempt, channel);
        let mut recording = pin!(async {
            let stdout = record(stdout, Channel::Stdout, log(Channel::Stdout), max_bytes, &live.task);
            let stderr = record(stderr, Channel::Stderr, log(Channel::Stderr), max_bytes, &live.task);
            tokio::try_join!(stdout, stderr).map(drop).map_err(Fault::from)
        });
        let input = live.stdin(self.folders)?;
        let mut feeding = pin!(input.feed(stdin));
        let mut exit = pin!(control.exit());
        let mut timeout = pin!(tokio::time::sleep(time_left));
        let mut recorded = false;
        let mut fed = false;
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
        let ending = self.instance.guest.with_unbounded_throttling(running).await?;

        let wind_down = self.instance.guest.guard(async {
            if !matches!(ending, Ending::Exited(_)) {
                control.kill().await?;
            }
            if recorded { Ok(()) } else { recording.await }
        });
        let late = || Err(Fault::Agent("it held back the command's last output".into()));
        let last_output = match ending {
            Ending::Exited(_) => self.instance.guest.client().monitor().timeout(WIND_DOWN, wind_down).await,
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
        let job = &self.plan.job;
        let limits = &self.config.get().limits;
        let selection = Selection {
            patterns: job.artifacts.clone(),
            max_files: limits.artifact_files,
            max_bytes: mib_to_bytes(limits.artifacts_mib),
        };
        let mut collection = Collection::new(self.folders.artifacts_of(&self.live.task.borrow()), selection);
        // Nothing may be left to change the files, or to meddle with the helper that reads them.
        let outcome = match command.kill().await {
            Ok(()) => {
                let collected = tokio::time::timeout(
                    COLLECTING,
                    self.instance.guest.collect(&job.workdir, &mut collection),
                );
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
