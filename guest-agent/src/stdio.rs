//! Pipes between a process and its streams.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use embercell_protocol::frame::CHUNK_BYTES;
use embercell_protocol::link::{Reader, Writer};
use embercell_protocol::message::Credentials;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;

/// Time for a filter, such as the `tee` in `exec > >(tee log)`, to pass on the last of a command's output.
const GRACE: Duration = Duration::from_millis(250);

/// The agent's ends of a process's pipes.
pub struct Pipes {
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    /// A terminal has one output.
    pub stderr: Option<pipe::Receiver>,
}

/// Returns the agent's ends and the child's.
pub fn open(user: &Credentials) -> io::Result<(Pipes, [OwnedFd; 3])> {
    let pipe = || -> io::Result<(OwnedFd, OwnedFd)> {
        let (read_end, write_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        // Opening /dev/stdout opens the pipe anew, which only its owner may do.
        std::os::unix::fs::fchown(&read_end, Some(user.uid), Some(user.gid))?;
        Ok((read_end, write_end))
    };
    let (child_in, stdin) = pipe()?;
    let (stdout, child_out) = pipe()?;
    let (stderr, child_err) = pipe()?;
    let pipes = Pipes {
        stdin: pipe::Sender::from_owned_fd(stdin)?,
        stdout: pipe::Receiver::from_owned_fd(stdout)?,
        stderr: Some(pipe::Receiver::from_owned_fd(stderr)?),
    };
    Ok((pipes, [child_in, child_out, child_err]))
}

/// Stops reading when the process stops, so that the host's writer is held back as by a pipe.
pub async fn feed(mut stream: Reader, mut pipe: pipe::Sender) {
    while let Some(bytes) = stream.next().await {
        if pipe.write_all(&bytes).await.is_err() {
            return;
        }
    }
}

/// How far a stream has come.
#[derive(Clone, Copy)]
pub struct Drained {
    pub size: u64,
    /// Some process can still write to the pipe.
    pub is_open: bool,
}

/// Copies output until the pipe ends, or until shortly after the process has `exited`. The pipe lasts as
/// long as any background process that inherited it, and the result must not wait for those.
pub async fn drain(pipe: &mut pipe::Receiver, stream: &Writer, exited: impl Future) -> Drained {
    let mut exited = std::pin::pin!(async {
        exited.await;
        tokio::time::sleep(GRACE).await;
    });
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    let mut size = 0;
    loop {
        chunk.clear();
        tokio::select! {
            biased;
            _ = &mut exited => {
                let (last, is_open) = leftovers(pipe);
                stream.write(&last).await;
                return Drained { size: size + last.len() as u64, is_open };
            }
            read = pipe.read_buf(&mut chunk) => match read {
                Ok(1..) => stream.write(&chunk).await,
                _ => return Drained { size, is_open: false },
            },
        }
        size += chunk.len() as u64;
    }
}

/// Reads output that the host no longer wants. With a closed pipe, a server that a command left behind would die at
/// its next log line.
pub async fn discard(mut pipe: pipe::Receiver) {
    let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
}

/// All that is in the pipe, and no more than it holds. A terminal gives only a part at each read.
/// Also says whether the pipe may still be open.
fn leftovers(pipe: &pipe::Receiver) -> (Vec<u8>, bool) {
    let capacity = fcntl(pipe, FcntlArg::F_GETPIPE_SZ).map_or(128 << 10, |bytes| bytes as usize);
    let mut bytes = vec![0; capacity];
    let mut length = 0;
    let is_open = loop {
        match nix::unistd::read(pipe, &mut bytes[length..]) {
            Ok(0) => break length == capacity,
            Ok(more) => length += more,
            Err(_) => break true,
        }
    };
    bytes.truncate(length);
    (bytes, is_open)
}
