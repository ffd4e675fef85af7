//! One operation on a running sandbox's files, carried out by a helper with its user's rights.

use std::io;
use std::pin::pin;

use bytes::{Bytes, BytesMut};
use embercell_protocol::file_calls::{FileCall, FileReply};
use embercell_protocol::frame;
use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::{Launch, Profile, Program};
use futures_util::{Stream, StreamExt};

use super::client::{AgentClient, CALL_TIMEOUT};
use super::deadline::TransferDeadline;
use super::fault::Fault;
use super::process::Lease;

/// Dropping it ends the helper.
pub struct FileHelper {
    input: Writer,
    replies: Replies,
}

struct Replies {
    lease: Lease,
    output: Reader,
    buffer: BytesMut,
}

impl Replies {
    async fn next(&mut self) -> Result<FileReply, Fault> {
        let Self { lease, output, buffer } = self;
        let reading = async {
            loop {
                if let Some(reply) = frame::decode(buffer).map_err(|error| Fault::Agent(error.to_string()))? {
                    return Ok(reply);
                }
                let cut_short = || Fault::Agent("its helper for files ended early".into());
                buffer.extend_from_slice(&output.next().await.ok_or_else(cut_short)?);
            }
        };
        lease.0.client.guard(reading).await
    }
}

impl FileHelper {
    /// Starts a helper that carries out `call` under `profile`.
    pub async fn start(client: &AgentClient, mut profile: Profile, call: &FileCall) -> Result<Self, Fault> {
        // It must start even while a command's processes fill the cap.
        profile.max_processes *= 2;
        let launch = Launch { program: Program::FileCall, profile, workdir: "/".into(), timeout: None };
        let (handle, [output, _]) = client.new_process();
        let input = handle.stdin();
        let lease = Lease(handle);
        let mut deadline = TransferDeadline::start(client);
        deadline
            .step(lease.0.start(launch, None))
            .await??
            .map_err(|failure| Fault::Agent(failure.message))?;
        let mut record = Vec::new();
        frame::encode(call, &mut record).map_err(io::Error::other)?;
        client.guard(deadline.step(input.write(&record))).await?;
        Ok(Self { input, replies: Replies { lease, output, buffer: BytesMut::new() } })
    }

    /// Waits for a reply with no deadline, as a watch on a folder must.
    pub async fn next_whenever(&mut self) -> Result<FileReply, Fault> {
        self.replies.next().await
    }

    pub async fn next(&mut self) -> Result<FileReply, Fault> {
        // Removing a large tree says nothing until it is done.
        let late = || Fault::Agent("its helper for files fell silent".into());
        self.replies
            .lease
            .0
            .client
            .monitor()
            .timeout(5 * CALL_TIMEOUT, self.replies.next())
            .await
            .ok_or_else(late)?
    }

    /// Returns the first reply, which comes before the end of `content` if the helper fails.
    pub async fn send<E: From<Fault>>(
        &mut self,
        content: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<FileReply, E> {
        let client = self.replies.lease.0.client.clone();
        let sending = async {
            let mut content = pin!(content);
            while let Some(bytes) = content.next().await.transpose()? {
                let mut deadline = TransferDeadline::start(&client);
                deadline.credit(bytes.len());
                deadline.step(self.input.write(&bytes)).await?;
            }
            self.input.end();
            Ok::<_, E>(())
        };
        tokio::select! {
            sent = sending => sent?,
            reply = self.replies.next() => return Ok(reply?),
        }
        Ok(self.next().await?)
    }
}
