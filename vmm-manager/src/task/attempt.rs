//! One run of a task in one sandbox: files in, the command, artifacts out.

use std::pin::pin;
use std::time::{Duration, Instant};

use embercell_protocol::files::Selection;
use embercell_protocol::message::{Exit, Failure, Program, Status};

use super::live::Live;
use super::output;
use super::permits::Pass;
use super::service::Service;
use crate::config::mib_to_bytes;
use crate::policy::Plan;
use crate::record::{Channel, State, TaskError};
use crate::sandbox::{Collection, Control, Fault, Process, Sandbox};
use crate::util::{blocking_if_there, now};

/// How long a guest gets to kill a command and hand over its last output. Then it is destroyed anyway.
const WIND_DOWN: Duration = Duration::from_secs(30);

/// Artifacts come after the timeout and after a cancel, so neither can bound them.
const COLLECTING: Duration = Duration::from_secs(15 * 60);

/// How an attempt ended.
pub enum Ending {
    Exited(Exit),
    /// The host killed the whole sandbox, as it does when a workload under gVisor passes its limit.
    SandboxOutOfMemory,
    TimedOut,
    Cancelled,
    NotLaunched(Failure),
    FilesNotWritten(String),
    /// Of the task's image, or of the one that it built.
    ImportFailed {
        error: TaskError,
        may_pass: bool,
    },
    Faulted(Fault),
    /// The daemon is stopping, or did.
    Interrupted,
}

pub fn milliseconds(duration: Duration) -> Option<f64> {
    Some(duration.as_micros() as f64 / 1000.0)
}

pub struct Attempt<'a> {
    pub service: &'a Service,
    pub live: &'a Live,
    /// With all that was provisional in `live`'s settled.
    pub plan: &'a Plan,
    pub sandbox: &'a Sandbox,
    pub pass: &'a Pass<'a>,
    /// When the task left the queue.
    pub called: Instant,
}

impl Attempt<'_> {
    pub async fn run(&self) -> Result<Ending, Fault> {
        let (job, id, folders) = (&self.plan.job, self.live.task.borrow().id, self.service.folders.clone());
        let inputs = blocking_if_there(folders.inputs_of(id), move |_| folders.load_inputs(id)).await?;
        // Before the tenant's files, among which a link could lead root's writes astray.
        if let Some(stand_in) = self.plan.profile.stand_in() {
            self.sandbox.accommodate(self.plan.profile.user(), stand_in).await?;
        }
        if let Some(authority) = &self.pass.authority {
            self.sandbox.trust(&authority.certificate_pem).await?;
        }
        if !inputs.files.is_empty() {
            let open = |index| self.service.folders.open_input(id, &inputs, index);
            tokio::select! {
                written = self.sandbox.write_files(&job.workdir, &inputs.files, open) => if let Err(why) = written? {
                    return Ok(Ending::FilesNotWritten(why));
                },
                () = self.live.cancel.cancelled() => return Ok(Ending::Cancelled),
            }
        }
        if self.live.cancel.is_cancelled() {
            return Ok(Ending::Cancelled);
        }
        self.mark_running().await?;

        let mut env = job.env.clone();
        env.extend(self.pass.variables().into_iter().chain(inputs.env));
        let program = Program::Command { argv: job.argv.clone(), env: env.into_iter().collect() };
        let (cpu_before, started) = (self.sandbox.cpu_time(), Instant::now());
        let mut process = match self.sandbox.spawn(program, &job.workdir).await? {
            Ok(process) => process,
            Err(failure) => return Ok(Ending::NotLaunched(failure)),
        };
        let ending = self.supervise(&mut process).await;
        let cpu = self.sandbox.cpu_time().zip(cpu_before).map(|(after, before)| after.saturating_sub(before));
        self.live.task.send_modify(|task| {
            task.timings.run_ms = milliseconds(started.elapsed());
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
        ending
    }

    /// Stored before the command starts, so that a crash can never make it run twice.
    async fn mark_running(&self) -> Result<(), Fault> {
        let mut task = self.live.current();
        (task.state, task.started_at) = (State::Running, Some(now()));
        self.service.store.update_task(&task).await.map_err(|error| Fault::Host(error.to_string()))?;
        task.timings.start_ms = milliseconds(self.called.elapsed());
        self.live.task.send_replace(task);
        Ok(())
    }

    async fn supervise(
        &self,
        Process { control, stdin, stdout, stderr }: &mut Process<'_>,
    ) -> Result<Ending, Fault> {
        let (live, max_bytes) = (self.live, mib_to_bytes(self.service.config.limits.output_mib));
        let folder = self.service.folders.attempt_of(&live.task.borrow());
        let mut recording = pin!(async {
            let stdout = output::record(stdout, Channel::Stdout, &folder, max_bytes, &live.task);
            let stderr = output::record(stderr, Channel::Stderr, &folder, max_bytes, &live.task);
            tokio::try_join!(stdout, stderr).map(drop).map_err(Fault::from)
        });
        let (mut feeding, mut exit) = (pin!(live.stdin.feed(stdin)), pin!(control.wait()));
        let mut timeout = pin!(tokio::time::sleep(live.plan.job.timeout));
        let (mut recorded, mut fed) = (false, false);
        let running = async {
            loop {
                tokio::select! {
                    biased;
                    exit = &mut exit => return exit.map(Ending::Exited),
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
        let late = |_| Err(Fault::Agent("it held back the command's last output".into()));
        match (tokio::time::timeout(WIND_DOWN, wind_down).await.unwrap_or_else(late), &ending) {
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
    async fn collect_artifacts(&self, command: &Control<'_>) -> Result<(), Fault> {
        let (job, limits) = (&self.plan.job, &self.service.config.limits);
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
            tracing::warn!(task = %self.live.task.borrow().id, %fault, "not all artifacts were collected");
            collection.mark_incomplete();
        }
        self.live.task.send_modify(|task| {
            (task.artifacts, task.artifacts_omitted) = (collection.artifacts, collection.omitted);
        });
        outcome.or_else(|fault| if matches!(fault, Fault::Host(_)) { Err(fault) } else { Ok(()) })
    }
}
