//! A task's command, or a helper before or after it. A long-lived sandbox's processes have a [`Handle`].

use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::{
    Exit, Failure, FailureKind, Launch, ProcessId, Reply, Request, stdio_streams,
};
use embercell_types::text::printable;

use super::client::unexpected;
use super::{AgentClient, Fault, Handle};

pub struct Process<'a> {
    pub control: Control<'a>,
    pub stdin: Writer,
    pub stdout: Reader,
    pub stderr: Reader,
}

pub struct Control<'a> {
    agent: &'a AgentClient,
    process: ProcessId,
}

/// A process's id and streams, before it is started. Its output may overtake the answer to that.
pub struct Pipes {
    pub process: ProcessId,
    stdin: Writer,
    stdout: Reader,
    stderr: Reader,
}

impl Pipes {
    pub(super) fn open(agent: &AgentClient) -> Self {
        let (Handle { id: process, .. }, [stdout, stderr]) = agent.new_process();
        Self { process, stdin: agent.link().writer(stdio_streams(process)[0]), stdout, stderr }
    }

    /// `stored` is how much of its output and of its errors an earlier daemon took.
    pub fn resume(client: &AgentClient, process: ProcessId, stored: [u64; 2]) -> Self {
        let (_, [stdout, stderr]) = client.known_process(process, stored);
        Self { process, stdin: client.link().resume_writer(stdio_streams(process)[0]), stdout, stderr }
    }
}

impl<'a> Process<'a> {
    pub(super) async fn spawn(
        agent: &'a AgentClient,
        launch: Launch,
    ) -> Result<Result<Self, Failure>, Fault> {
        Self::start(agent, Pipes::open(agent), launch).await
    }

    /// One that has been started before is not started again.
    pub(super) async fn start(
        agent: &'a AgentClient,
        pipes: Pipes,
        launch: Launch,
    ) -> Result<Result<Self, Failure>, Fault> {
        let Pipes { process, stdin, stdout, stderr } = pipes;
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
        self.agent.handle(self.process).wait().await.map(|(exit, _)| exit)
    }

    /// Returns once the process and all its descendants are gone.
    pub async fn kill(&self) -> Result<(), Fault> {
        self.agent.order(Request::Kill { process: self.process }).await
    }
}

/// Why a helper failed, in its own words. The caller sets the deadline.
pub(super) async fn complaint(stderr: &mut Reader) -> String {
    let mut text = Vec::new();
    while text.len() < 4096
        && let Some(bytes) = stderr.next().await
    {
        text.extend_from_slice(&bytes);
    }
    match String::from_utf8_lossy(&text).trim() {
        "" => "the files could not be moved".to_owned(),
        text => printable(text, 500),
    }
}
