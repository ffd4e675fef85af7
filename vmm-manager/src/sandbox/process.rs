//! A process in a sandbox.

use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::{
    Exit, Failure, FailureKind, Launch, ProcessId, Reply, Request, stdio_streams,
};

use super::Fault;
use super::agent::{Agent, unexpected};
use crate::util::printable;

pub struct Process<'a> {
    pub control: Control<'a>,
    pub stdin: Writer,
    pub stdout: Reader,
    pub stderr: Reader,
}

pub struct Control<'a> {
    agent: &'a Agent,
    process: ProcessId,
}

impl<'a> Process<'a> {
    pub(super) async fn spawn(agent: &'a Agent, launch: Launch) -> Result<Result<Self, Failure>, Fault> {
        let (process, link) = (agent.next_process_id(), agent.link());
        // Output may overtake the answer, so the streams are open first.
        let [stdin, stdout, stderr] = stdio_streams(process);
        let (stdin, stdout, stderr) = (link.writer(stdin), link.reader(stdout), link.reader(stderr));
        match agent.ask(Request::Start { process, launch }).await? {
            Reply::Done => Ok(Ok(Self { control: Control { agent, process }, stdin, stdout, stderr })),
            Reply::Failed(Failure { kind, message }) if kind != FailureKind::Internal => {
                Ok(Err(Failure { kind, message: printable(&message, 500) }))
            }
            other => Err(unexpected(other)),
        }
    }
}

impl Control<'_> {
    /// The caller sets the deadline.
    pub async fn wait(&self) -> Result<Exit, Fault> {
        match self.agent.call(Request::Wait { process: self.process }).await? {
            Reply::Exited(exit) => Ok(exit),
            other => Err(unexpected(other)),
        }
    }

    /// Returns once the process and all its descendants are gone.
    pub async fn kill(&self) -> Result<(), Fault> {
        self.agent.order(Request::Kill { process: self.process }).await
    }
}
