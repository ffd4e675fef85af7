//! Starts a command, and follows it for as long as its guest runs on this daemon's line.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use embercell_protocol::link::Reader;
use embercell_protocol::message::{Failure, FailureKind, Launch, Program, Window};
use uuid::Uuid;

use super::command::Command;
use super::output;
use super::tenure::{Running, Tenure};
use crate::lasting::{CommandRecord, TerminalSize};
use crate::policy::Errand;
use crate::record::{Channel, State};
use crate::sandbox::{Fault, Handle, process_profile_of};
use crate::store::Idempotency;
use crate::task::Error;
use crate::task::attempt::WIND_DOWN;
use crate::task::ending::Ending;
use crate::util::{now, until};

/// A sandbox keeps hundreds of records in memory.
const RECORDED_COMMAND_BYTES: usize = 16 << 10;

pub struct Launching {
    pub id: Uuid,
    pub errand: Errand,
    pub main: bool,
    pub idempotency: Option<Idempotency>,
}

pub struct Attached {
    pub command: Arc<Command>,
    pub handle: Handle,
    pub outputs: [Reader; 2],
}

/// What the guest needs to start a command.
pub struct Start {
    launch: Launch,
    terminal: Option<Window>,
    stdin: Bytes,
}

fn shortened(argv: &[String]) -> Vec<String> {
    let (mut words, mut room) = (Vec::new(), RECORDED_COMMAND_BYTES);
    for word in argv {
        if word.len() >= room {
            words.push(format!("{}…", &word[..word.floor_char_boundary(room)]));
            break;
        }
        room -= word.len() + 1;
        words.push(word.clone());
    }
    words
}

impl Launching {
    pub fn start(self, tenure: &Arc<Tenure>, running: &Arc<Running>) -> Result<Arc<Command>, Error> {
        let Errand { argv, env, user, workdir, stdin, stdin_open, terminal, timeout, background, labels } =
            self.errand;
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
            stdout: Default::default(),
            stderr: Default::default(),
        };
        let (handle, outputs) = running.line.new_process();
        let command = Arc::new(Command::new(&tenure.commands.folder, record, handle.id, self.idempotency));
        if let Some(earlier) = tenure.commands.add(&command)? {
            return Ok(earlier);
        }
        let (program, profile) = (
            Program::Command { argv, env: env.into_iter().collect() },
            process_profile_of(&tenure.charter().plan.profile, user),
        );
        let terminal = terminal.map(|TerminalSize { rows, columns }| Window { rows, columns });
        let start =
            Start { launch: Launch { program, profile, workdir, timeout }, terminal, stdin: stdin.into() };
        Attached { command: Arc::clone(&command), handle, outputs }.supervise(tenure, running, Some(start));
        Ok(command)
    }
}

impl Attached {
    /// With no `start`, the guest has the command already.
    pub fn supervise(self, tenure: &Arc<Tenure>, running: &Running, start: Option<Start>) {
        let Self { command, handle, outputs: [stdout, stderr] } = self;
        let (is_new, tenure, record) = (start.is_some(), Arc::clone(tenure), command.record.borrow().clone());
        let awake = (!record.background && !record.terminal).then(|| tenure.keep_awake());
        // All three calls are sent now, so a short command costs one trip to the guest.
        let (opened, stdin) = match start {
            Some(Start { launch, terminal, stdin }) => (handle.open(Some(launch), terminal), stdin),
            None => (handle.open(None, None), Bytes::new()),
        };
        if !stdin.is_empty() || !record.stdin_open {
            drop(handle.feed(0, stdin, !record.stdin_open));
        }
        let exit = handle.wait();

        running.supervisors.spawn(async move {
            let mut following = pin!(handle.line().guard(async {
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
                let stdout = output::record(&tenure, &command, Channel::Stdout, stdout);
                let stderr = output::record(&tenure, &command, Channel::Stderr, stderr);
                let (exit, (), ()) = tokio::try_join!(exit, stdout, stderr)?;
                Ok(if exit.was_stopped { Ending::TimedOut } else { Ending::Exited(exit) })
            }));
            let outcome = tokio::select! {
                biased;
                outcome = &mut following => outcome,
                // The agent keeps the deadline too, but its clock stops while the sandbox is paused.
                () = until(record.times_out_at) => {
                    let ended = async { tokio::join!(following, handle.kill()).0 };
                    tokio::time::timeout(WIND_DOWN, ended).await.unwrap_or(Ok(Ending::TimedOut))
                }
            };
            let has_begun = !is_new || command.record.borrow().pid.is_some();
            match outcome {
                // The next line to its guest goes on with it, or the sandbox's end ends it.
                Err(_) if handle.line().has_failed() && has_begun => return,
                outcome => command.end(outcome.unwrap_or_else(Ending::Faulted)),
            }
            handle.forget();
            drop(awake);
            tenure.commands.forget_surplus();
        });
    }
}
