//! Passes bytes both ways, unread.

use std::io;
use std::pin::pin;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use super::sandbox::Sandbox;

pub const BUFFER_BYTES: usize = 128 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// Either side may finish sending and go on reading.
pub async fn run(guest: impl Stream, server: impl Stream, sandbox: &Sandbox) -> io::Result<()> {
    let ((from_guest, to_guest), (from_server, to_server)) =
        (tokio::io::split(guest), tokio::io::split(server));
    let (mut up, mut down) = (pin!(pump(from_guest, to_server)), pin!(pump(from_server, to_guest)));
    tokio::select! {
        // If the server has stopped reading, its last words may say why.
        sent = &mut up => match sent {
            Err(error) if !is_the_writers(&error) => Err(error),
            _ => sandbox.finishing.run_until_cancelled(down).await.unwrap_or(Ok(())).and(sent),
        },
        // A guest that is gone cannot be written to, and what it sent is still due.
        received = &mut down => match received {
            Err(error) if !sandbox.finishing.is_cancelled() => Err(error),
            _ => up.await,
        },
    }
}

fn is_the_writers(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

async fn pump(reader: impl AsyncRead + Unpin, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER_BYTES, reader), &mut writer).await?;
    writer.shutdown().await
}
