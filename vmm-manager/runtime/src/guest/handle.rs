//! One of the many processes of a long-lived sandbox.

use bytes::Bytes;
use embercell_protocol::link::Reader;
use embercell_protocol::message::{
    Exit, Failure, FailureKind, Launch, ProcessId, Reply, Request, Window, stdio_streams,
};
use embercell_types::text::printable;

use super::client::{done, unexpected};
use super::{AgentClient, Fault};

/// The inner error is the process's own, such as not being found or having ended.
pub type Answered<T> = Result<Result<T, Failure>, Fault>;

/// Each call is sent when it is made, so one need not wait for the answer to the one before.
#[derive(Clone)]
pub struct Handle {
    pub(super) client: AgentClient,
    pub id: ProcessId,
}

/// Has the agent forget the id when it is dropped.
pub(super) struct Lease(pub Handle);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.forget();
    }
}

pub(super) fn answered<T>(reply: Reply, read: impl FnOnce(Reply) -> Result<T, Fault>) -> Answered<T> {
    match reply {
        Reply::Failed(Failure { kind, message }) => {
            Ok(Err(Failure { kind, message: printable(&message, 500) }))
        }
        other => read(other).map(Ok),
    }
}

fn pid(reply: Reply) -> Result<u32, Fault> {
    if let Reply::Opened { pid } = reply { Ok(pid) } else { Err(unexpected(reply)) }
}

impl AgentClient {
    pub fn handle(&self, id: ProcessId) -> Handle {
        Handle { client: self.clone(), id }
    }

    /// With its two outputs, which may overtake the answer to its start.
    pub fn new_process(&self) -> (Handle, [Reader; 2]) {
        let id = self.next_process_id();
        let [_, outputs @ ..] = stdio_streams(id);
        (self.handle(id), outputs.map(|stream| self.link().reader(stream)))
    }

    /// For before the line is connected. The host has `stored` bytes of each output already.
    pub fn known_process(&self, id: ProcessId, stored: [u64; 2]) -> (Handle, [Reader; 2]) {
        self.skip_process_ids_below(id.saturating_add(1));
        let [_, outputs @ ..] = stdio_streams(id);
        let readers = [0, 1].map(|index| self.link().resume_reader(outputs[index], stored[index]));
        (self.handle(id), readers)
    }
}

impl Handle {
    pub fn client(&self) -> &AgentClient {
        &self.client
    }

    /// Answered with its pid. With no `launch`, it only asks how an earlier start went.
    pub fn open(
        &self,
        launch: Option<Launch>,
        terminal: Option<Window>,
    ) -> impl Future<Output = Answered<u32>> + use<> {
        let process = self.id;
        let request =
            launch.map_or(Request::Find { process }, |launch| Request::Open { process, launch, terminal });
        let reply = self.client.call(request);
        async move { answered(reply.await?, pid) }
    }

    /// If it left a process that has its output open, also returns the sizes within which its own output lies.
    pub fn wait(&self) -> impl Future<Output = Result<(Exit, Option<[u64; 2]>), Fault>> + use<> {
        let reply = self.client.call(Request::Wait { process: self.id });
        async move {
            match reply.await? {
                Reply::Exited(exit) => Ok((exit, None)),
                Reply::ExitedLeavingOutputOpen { exit, output_sizes } => Ok((exit, Some(output_sizes))),
                other => Err(unexpected(other)),
            }
        }
    }

    /// Answered with the size of its whole input, once it has room. That may take any time.
    pub fn feed(
        &self,
        offset: u64,
        bytes: Bytes,
        close: bool,
    ) -> impl Future<Output = Answered<u64>> + use<> {
        let reply = self.client.call(Request::Feed { process: self.id, offset, bytes, close });
        let size = |reply| if let Reply::Fed { size } = reply { Ok(size) } else { Err(unexpected(reply)) };
        async move { answered(reply.await?, size) }
    }

    pub async fn signal(&self, signal: u8) -> Answered<()> {
        answered(self.client.ask(Request::Signal { process: self.id, signal }).await?, done)
    }

    pub async fn resize(&self, window: Window) -> Answered<()> {
        answered(self.client.ask(Request::Resize { process: self.id, window }).await?, done)
    }

    /// With all that descends from it.
    pub async fn kill(&self) -> Result<(), Fault> {
        match self.client.ask(Request::Kill { process: self.id }).await? {
            Reply::Failed(Failure { kind: FailureKind::NeverStarted, .. }) => Ok(()),
            other => done(other),
        }
    }

    /// This kills it if it still runs.
    pub fn forget(&self) {
        drop(self.client.call(Request::Forget { process: self.id }));
    }
}
