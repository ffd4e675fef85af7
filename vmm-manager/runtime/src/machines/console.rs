//! The tail of what a machine prints. It explains a machine that failed, and is never trusted.

use std::io;
use std::os::fd::OwnedFd;

use embercell_types::text::printable;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const KEPT_BYTES: usize = 4096;
/// After this much output the pipe is closed, so that a machine cannot use up the host's time.
const READ_BYTES: u64 = 1 << 20;

pub struct Console {
    tail: watch::Receiver<Vec<u8>>,
    _reader: AbortOnDropHandle<()>,
}

impl Console {
    /// Also returns the end to give to the machine.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let (write_end, read_end) = pipe::pipe()?;
        let (sender, tail) = watch::channel(Vec::new());
        let reader = tokio::spawn(async move {
            let mut output = read_end.take(READ_BYTES);
            let mut chunk = [0; 1024];
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                sender.send_modify(|tail| {
                    tail.extend_from_slice(&chunk[..length]);
                    tail.drain(..tail.len().saturating_sub(KEPT_BYTES));
                });
            }
        });
        Ok((Self { tail, _reader: AbortOnDropHandle::new(reader) }, write_end.into_blocking_fd()?))
    }

    /// An empty console, for a machine whose real one closed with an earlier daemon.
    pub fn lost() -> io::Result<Self> {
        Self::open().map(|(console, _closed)| console)
    }

    /// Returns whether `text` appeared before the console closed.
    pub async fn until_printed(&self, text: &str) -> bool {
        self.tail.clone().wait_for(|tail| String::from_utf8_lossy(tail).contains(text)).await.is_ok()
    }

    pub async fn until_closed(&self) {
        let _ = self.tail.clone().wait_for(|_| false).await;
    }

    /// The last lines, on one line.
    pub fn last_lines(&self) -> String {
        let tail = String::from_utf8_lossy(&self.tail.borrow()).into_owned();
        let lines: Vec<_> = tail.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let last = lines[lines.len().saturating_sub(8)..].iter().map(|line| printable(line, 240));
        Some(last.collect::<Vec<_>>().join(" | "))
            .filter(|lines| !lines.is_empty())
            .unwrap_or("nothing".into())
    }
}
