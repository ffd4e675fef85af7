//! How a command can end, and what its record then says.

use embercell_protocol::message::{Exit, Failure, FailureKind, Status};
use embercell_runtime::guest::Fault;
use embercell_types::record::{State, TaskError};
use embercell_types::sandbox::SandboxState;

/// How an attempt, or a command in a long-lived sandbox, ended.
pub enum Ending {
    Exited(Exit),
    /// The host killed the whole sandbox, as it does when a workload under gVisor passes its limit.
    SandboxOutOfMemory,
    TimedOut,
    Cancelled,
    /// Its long-lived sandbox was stopped, or has expired.
    SandboxEnded(SandboxState),
    NotLaunched(Failure),
    FilesNotWritten(String),
    /// Of the task's image, or of the one that it built.
    ImportFailed {
        error: TaskError,
        may_pass: bool,
    },
    Faulted(Fault),
    /// The daemon is stopping, or the sandbox did not outlast an earlier one.
    Interrupted,
    NodeLost,
}

impl Ending {
    /// For a command that was running when its sandbox came to `state`.
    pub fn of_sandbox(state: SandboxState) -> Self {
        match state {
            SandboxState::OutOfMemory => Self::SandboxOutOfMemory,
            SandboxState::Error => Self::Faulted(Fault::Lost("it ended while the command ran".into())),
            _ => Self::SandboxEnded(state),
        }
    }
}

pub struct Verdict {
    pub state: State,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub error: Option<TaskError>,
}

impl From<Ending> for Verdict {
    fn from(ending: Ending) -> Self {
        let plain = |state, error| Self { state, exit_code: None, signal: None, error };
        match ending {
            Ending::Exited(Exit { status, out_of_memory, .. }) => {
                let state = match status {
                    Status::Code(0) => State::Succeeded,
                    _ if out_of_memory => State::OutOfMemory,
                    _ => State::Failed,
                };
                match status {
                    Status::Code(code) => Self { exit_code: Some(code), ..plain(state, None) },
                    Status::Signal(signal) => Self { signal: Some(signal), ..plain(state, None) },
                }
            }
            Ending::SandboxOutOfMemory => plain(State::OutOfMemory, None),
            Ending::TimedOut => plain(State::TimedOut, None),
            Ending::Cancelled => plain(State::Cancelled, None),
            Ending::SandboxEnded(state) => plain(
                State::Cancelled,
                Some(TaskError::new("sandbox_ended", format!("the sandbox has ended: it is {state}"))),
            ),
            Ending::NotLaunched(failure) => {
                // The exit codes are a shell's.
                let (code, exit_code) = match failure.kind {
                    FailureKind::CommandNotFound => ("command_not_found", Some(127)),
                    FailureKind::CommandNotExecutable => ("command_not_executable", Some(126)),
                    FailureKind::WorkdirUnusable => ("workdir_unusable", None),
                    _ => ("command_not_started", None),
                };
                Self { exit_code, ..plain(State::Failed, Some(TaskError::new(code, failure.message))) }
            }
            Ending::FilesNotWritten(why) => {
                plain(State::Failed, Some(TaskError::new("files_not_written", why)))
            }
            Ending::ImportFailed { error, may_pass } => {
                plain(if may_pass { State::Error } else { State::Failed }, Some(error))
            }
            Ending::Faulted(fault) => {
                let code = match fault {
                    Fault::Start(_) => "sandbox_start_failed",
                    Fault::Lost(_) => "sandbox_lost",
                    Fault::Agent(_) => "agent_failed",
                    Fault::Host(_) => "host_failed",
                };
                plain(State::Error, Some(TaskError::new(code, fault)))
            }
            Ending::NodeLost => plain(State::Error, Some(TaskError::node_lost())),
            Ending::Interrupted => {
                let why = "the server or its host stopped, and the sandbox with it";
                plain(State::Error, Some(TaskError::new("interrupted", why)))
            }
        }
    }
}
