//! A connection to a TCP port inside a sandbox. It goes through the agent, and never touches the network.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use embercell_protocol::frame::CHUNK_BYTES;
use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::Request;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio_util::task::AbortOnDropHandle;

use super::client::{AgentClient, done};
use super::process::{Answered, Lease, answered};

/// Dropping it closes the connection.
pub struct Tunnel {
    stream: DuplexStream,
    _pump: AbortOnDropHandle<()>,
}

impl Tunnel {
    /// Connects to a TCP port in the guest. `held` is dropped when the connection closes.
    pub async fn open(client: &AgentClient, port: u16, held: impl Send + 'static) -> Answered<Self> {
        let (handle, [output, _]) = client.new_process();
        let process = handle.id;
        let lease = Lease(handle);
        let input = lease.0.stdin();
        Ok(answered(client.call_with_timeout(Request::Connect { process, port }).await?, done)?.map(|()| {
            let (stream, far_end) = tokio::io::duplex(2 * CHUNK_BYTES);
            let pumping = async move {
                tokio::select! {
                    () = pump(far_end, input, output) => {}
                    _ = lease.0.client.until_failed() => {}
                }
                drop(held);
            };
            Self { stream, _pump: AbortOnDropHandle::new(tokio::spawn(pumping)) }
        }))
    }
}

/// Never returns, so that the streams stay open: the guest may need the last bytes again.
async fn pump(stream: DuplexStream, input: Writer, mut output: Reader) {
    let (mut from_caller, mut to_caller) = tokio::io::split(stream);
    let inward = async {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while let Ok(1..) = from_caller.read_buf(&mut chunk).await {
            input.write(&chunk).await;
            chunk.clear();
        }
        input.end();
    };
    let outward = async {
        while let Some(bytes) = output.next().await {
            to_caller.write_all(&bytes).await?;
        }
        to_caller.shutdown().await
    };
    let _ = tokio::join!(inward, outward, std::future::pending::<()>());
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
