//! Runs the two directions of a connection, so that each side sees when the other closes or fails.

use std::io;
use std::pin::pin;

use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf,
};

use super::guest::Guest;
use super::server::Server;
use super::splice::Splice;

/// A byte limit that makes [`pump`] run to the end of the stream.
pub const ALL: u64 = u64::MAX;

/// The buffer sizes for each direction. With the limit on connections, they bound the memory that one sandbox
/// can make the gateway use.
pub const UP_BYTES: usize = 32 << 10;
pub const DOWN_BYTES: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub trait Reader: AsyncBufRead + Unpin {}
impl<T: AsyncBufRead + Unpin> Reader for T {}

pub trait Writer: AsyncWrite + Unpin {}
impl<T: AsyncWrite + Unpin> Writer for T {}

pub fn halves<S: Stream>(stream: S, buffer_bytes: usize) -> (BufReader<ReadHalf<S>>, WriteHalf<S>) {
    let (reader, writer) = tokio::io::split(stream);
    (BufReader::with_capacity(buffer_bytes, reader), writer)
}

/// Writes and flushes `bytes`. Every failure becomes `BrokenPipe`, so that callers can tell it from a failure
/// to read.
pub async fn send(writer: &mut impl Writer, bytes: &[u8]) -> io::Result<()> {
    let sending = async { writer.write_all(bytes).await.and(writer.flush().await) };
    sending.await.map_err(|_| io::ErrorKind::BrokenPipe.into())
}

/// Returns the next buffered bytes, or none at the end of the stream. A TLS close without `close_notify`
/// counts as the end, because many programs close that way and their peers accept it.
pub async fn next(reader: &mut impl Reader) -> io::Result<&[u8]> {
    match reader.fill_buf().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(&[]),
        outcome => outcome,
    }
}

/// Passes up to `most` bytes, fewer only if the reader ends, and returns how many.
pub async fn pump(
    reader: &mut impl Reader,
    writer: &mut impl Writer,
    most: u64,
    splice: Option<Splice<'_>>,
) -> io::Result<u64> {
    let mut passed = 0;
    while passed < most
        && let bytes @ [_, ..] = next(reader).await?
    {
        let length = (bytes.len() as u64).min(most - passed) as usize;
        send(writer, &bytes[..length]).await?;
        reader.consume(length);
        passed += length as u64;
        // Splice only large transfers, because the pipe costs two more descriptors.
        if let Some(splice) = splice.filter(|splice| {
            passed >= DOWN_BYTES as u64 && passed < most && splice.buffers.reserve_for_splice()
        }) {
            return Ok(passed + splice.pass(most - passed).await?);
        }
    }
    Ok(passed)
}

/// Forwards bytes in both directions without parsing them.
pub async fn run(guest: &mut Guest<'_>, server: Server<'_>, splice: Splice<'_>) -> io::Result<()> {
    let guest_gone = guest.gone();
    let (mut from_guest, mut to_guest) = halves(guest, UP_BYTES);
    let (mut from_server, mut to_server) = halves(server, DOWN_BYTES);
    let up = async { pump(&mut from_guest, &mut to_server, ALL, None).await.map(|_| to_server) };
    let down = async { pump(&mut from_server, &mut to_guest, ALL, Some(splice)).await.map(|_| to_guest) };
    both_ways(up, down, guest_gone).await
}

/// Runs both directions. Each future returns its writer when its reader has ended, and the other may continue
/// after that.
pub async fn both_ways(
    up: impl Future<Output = io::Result<impl Writer>>,
    down: impl Future<Output = io::Result<impl Writer>>,
    guest_gone: impl Future<Output = ()>,
) -> io::Result<()> {
    let mut up = pin!(up);
    let mut down = pin!(down);
    // A side that has stopped reading may have sent the reason, so after a write error the other direction
    // finishes before the reset.
    let is_the_writers = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    tokio::select! {
        sent = &mut up => match sent {
            Ok(mut to_server) => tokio::select! {
                biased;
                () = async { let _ = to_server.shutdown().await; guest_gone.await } => Ok(()),
                received = down => received?.shutdown().await,
            },
            Err(error) if is_the_writers(&error) => tokio::select! {
                _ = down => Err(error),
                () = guest_gone => Err(error),
            },
            Err(error) => Err(error),
        },
        received = &mut down => {
            match received {
                Ok(mut to_guest) => drop(to_guest.shutdown().await),
                Err(error) if is_the_writers(&error) => {}
                Err(error) => return Err(error),
            }
            up.await?.shutdown().await
        }
    }
}
