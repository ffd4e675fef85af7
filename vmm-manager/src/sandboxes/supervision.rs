//! Starts a command, and follows it for as long as its guest stays connected to this daemon.

use std::pin::pin;
use std::sync::Arc;
use std::{fs, io};

use bytes::Bytes;
use embercell_policy::CommandSpec;
use embercell_protocol::link::Reader;
use embercell_protocol::message::{Exit, Failure, FailureKind, Launch, Program, Window};
use embercell_runtime::guest::{Fault, Process, process_profile_of};
use embercell_store::Idempotency;
use embercell_sys::error::unless_missing;
use embercell_types::record::{Channel, State};
use embercell_types::sandbox::{CommandRecord, TerminalSize};
use embercell_types::time::now;
use futures_util::FutureExt;
use jiff::Timestamp;
use uuid::Uuid;

use super::command::{Attached, Command};
use super::handle::{Awake, Running, SandboxHandle};
use super::output;
use crate::deadline::until;
use crate::error::Error;
use crate::instance::{Ending, WIND_DOWN};

/// A sandbox keeps hundreds of records in memory.
const RECORDED_COMMAND_BYTES: usize = 16 << 10;

pub struct NewCommand {
    pub id: Uuid,
    pub command_spec: CommandSpec,
    pub main: bool,
    pub idempotency: Option<Idempotency>,
}

/// What the guest needs to start a command.
pub struct Start {
    launch: Launch,
    terminal: Option<Window>,
    stdin: Bytes,
}

fn shortened(argv: &[String]) -> Vec<String> {
    let mut words = Vec::new();
    let mut bytes_left = RECORDED_COMMAND_BYTES;
    for word in argv {
        if word.len() >= bytes_left {
            words.push(format!("{}…", &word[..word.floor_char_boundary(bytes_left)]));
            break;
        }
        bytes_left -= word.len() + 1;
        words.push(word.clone());
    }
    words
}

impl NewCommand {
    /// Blocks.
    pub fn start(self, handle: &Arc<SandboxHandle>, running: &Arc<Running>) -> Result<Arc<Command>, Error> {
        let CommandSpec {
            argv,
            env,
            user,
            workdir,
            stdin,
            stdin_open,
            terminal,
            timeout,
            background,
            labels,
        } = self.command_spec;
        let record = CommandRecord {
            id: self.id,
            state: State::Running,
            done: false,
            exit_code: None,
            signal: None,
            error: None,
            command: shortened(&argv),
            user: user.name.clone(),
            workdir: workdir.clone(),
            pid: None,
            main: self.main,
            background,
            terminal: terminal.is_some(),
            stdin_open,
            labels,
            started_at: now(),
            times_out_at: timeout.and_then(|timeout| now().checked_add(timeout).ok()),
            ended_at: None,
            output_open: false,
            stdout: Default::default(),
            stderr: Default::default(),
        };
        let (process_handle, outputs) = running.client.new_process();
        let command =
            Arc::new(Command::new(&handle.commands.folder, record, process_handle.id, self.idempotency));
        if let Some(earlier) = handle.commands.add(&command, &stdin)? {
            return Ok(earlier);
        }
        let program = Program::Command { argv, env: env.into_iter().collect() };
        let profile = process_profile_of(&handle.spec().plan.profile, user);
        let terminal = terminal.map(|TerminalSize { rows, columns }| Window { rows, columns });
        let start =
            Start { launch: Launch { program, profile, workdir, timeout }, terminal, stdin: stdin.into() };
        Attached { command: Arc::clone(&command), process_handle, outputs }.supervise(
            handle,
            running,
            Some(start),
        );
        Ok(command)
    }
}

impl Attached {
    /// With no `start`, the guest has the command already.
    pub fn supervise(self, handle: &Arc<SandboxHandle>, running: &Running, start: Option<Start>) {
        let Self { command, process_handle, outputs } = self;
        let is_new = start.is_some();
        let handle = Arc::clone(handle);
        let record = command.record.borrow().clone();
        let awake = (!record.background && !record.terminal && !record.done).then(|| handle.keep_awake());
        // All three calls are sent now, so a short command costs one trip to the guest.
        let (opened, stdin) = match start {
            Some(Start { launch, terminal, stdin }) => {
                (process_handle.start(launch, terminal).boxed(), Ok(stdin))
            }
            None => (process_handle.find().boxed(), undelivered_input(&command)),
        };
        let has_input = stdin.as_ref().is_ok_and(|stdin| !stdin.is_empty());
        let fed = stdin.map(|stdin| {
            (has_input || !record.stdin_open).then(|| process_handle.feed(0, stdin, !record.stdin_open))
        });
        let exit = process_handle.wait();
        running.supervisors.spawn(async move {
            let oom_kills_before = process_handle.client().monitor().oom_kills();
            let supervisor = Supervisor {
                handle: &handle,
                command: &command,
                process_handle: &process_handle,
                oom_kills_before,
            };
            let mut following = pin!(process_handle.client().guard(async {
                let pid = match opened.await? {
                    Ok(pid) => pid,
                    Err(Failure { kind: FailureKind::NeverStarted, .. }) => {
                        return Ok(Ending::Faulted(Fault::Lost(
                            "it stopped before the command began".into(),
                        )));
                    }
                    Err(failure) => return Ok(Ending::NotLaunched(failure)),
                };
                command.record.send_modify(|record| record.pid = Some(pid));
                if let Some(fed) = fed?.filter(|_| has_input) {
                    // The inner error says that it has ended without reading.
                    let _ = fed.await?;
                    let _ = tokio::fs::remove_file(command.input_file()).await;
                }
                supervisor.follow(exit, outputs, awake).await
            }));
            let outcome = tokio::select! {
                biased;
                outcome = &mut following => outcome,
                () = supervisor.until_overdue(record.times_out_at) => Ok(Ending::TimedOut),
            };
            let has_begun = !is_new || command.record.borrow().pid.is_some();
            let has_changed = match (outcome, handle.ending.get()) {
                // The next connection to its guest goes on with it, or the sandbox's end ends it.
                (Err(_), _) if process_handle.client().has_failed() && has_begun => return,
                (Err(_), Some(state)) => command.end(Ending::of_sandbox(*state), false),
                (outcome, _) => command.end(outcome.unwrap_or_else(Ending::Faulted), false),
            };
            let commands = Arc::clone(&handle.commands);
            let command = Arc::clone(&command);
            let _ = tokio::task::spawn_blocking(move || {
                if command.forgotten.is_cancelled() {
                    // It has written since they were removed.
                    command.remove_files();
                } else if has_changed {
                    command.save_ending();
                }
                if has_input {
                    let _ = fs::remove_file(command.input_file());
                }
                commands.forget_surplus();
            })
            .await;
            // Only now, because a restarted daemon asks the agent for an ending that was not stored.
            process_handle.forget();
        });
    }
}

/// The guest skips what it has had before.
fn undelivered_input(command: &Command) -> io::Result<Bytes> {
    Ok(unless_missing(fs::read(command.input_file()))?.unwrap_or_default().into())
}

struct Supervisor<'a> {
    handle: &'a Arc<SandboxHandle>,
    command: &'a Arc<Command>,
    process_handle: &'a Process,
    oom_kills_before: u64,
}

impl Supervisor<'_> {
    /// Returns once its output has ended. If it left a process that has the output open, it is done before that.
    async fn follow(
        &self,
        exit: impl Future<Output = Result<(Exit, Option<[u64; 2]>), Fault>>,
        [stdout, stderr]: [Reader; 2],
        awake: Option<Awake>,
    ) -> Result<Ending, Fault> {
        let Self { handle, command, .. } = *self;
        let recording = async {
            let stdout = output::record(&handle.commands, command, Channel::Stdout, stdout);
            tokio::try_join!(stdout, output::record(&handle.commands, command, Channel::Stderr, stderr))
        };
        let exiting = async {
            let (exit, own_sizes) = exit.await?;
            let Some([stdout_bytes, stderr_bytes]) = own_sizes else { return Ok((exit, awake)) };
            let is_stored = |record: &CommandRecord| {
                record.stdout.size_bytes >= stdout_bytes && record.stderr.size_bytes >= stderr_bytes
            };
            // An agent that names sizes which it never sends only keeps its own command from being done.
            drop(command.record.subscribe().wait_for(is_stored).await);
            command.end(self.ending_of(exit), true);
            let commands = Arc::clone(&handle.commands);
            let command = Arc::clone(command);
            let _ = tokio::task::spawn_blocking(move || {
                command.save_ending();
                commands.forget_surplus();
            })
            .await;
            Ok::<_, Fault>((exit, None))
        };
        let ((exit, _awake), _) = tokio::try_join!(exiting, recording)?;
        Ok(self.ending_of(exit))
    }

    fn ending_of(&self, exit: Exit) -> Ending {
        // Under gVisor the host may kill a process before the agent does, and the guest sees only a failure.
        let out_of_memory =
            exit.out_of_memory || self.process_handle.client().monitor().oom_kills() > self.oom_kills_before;
        if exit.was_stopped { Ending::TimedOut } else { Ending::Exited(Exit { out_of_memory, ..exit }) }
    }

    /// Kills it at its deadline, and returns if it does not end even then. The agent keeps the deadline too, but
    /// its clock stops while the sandbox is paused.
    async fn until_overdue(&self, deadline: Option<Timestamp>) {
        let mut record = self.command.record.subscribe();
        let overdue = async {
            until(deadline).await;
            let _ = tokio::join!(
                tokio::time::timeout(WIND_DOWN, self.process_handle.kill()),
                tokio::time::sleep(WIND_DOWN)
            );
        };
        tokio::select! {
            biased;
            // What it left running has no deadline.
            () = async { drop(record.wait_for(|record| record.done).await) } => std::future::pending().await,
            () = overdue => {}
        }
    }
}
