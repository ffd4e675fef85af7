//! A task's standard input. It is spooled to a file, so it can come before the task starts and is
//! there again for a retry.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;

use bytes::Bytes;
use embercell_protocol::link::Writer;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::files::sync;
use embercell_sys::threads::blocking;
use futures_util::{Stream, StreamExt};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio::sync::{Mutex, Notify, watch};

use crate::error::Error;
use crate::folders::STDIN;

/// A sender this far ahead of the command waits, as it would on a pipe.
const MAX_UNREAD_BYTES: u64 = 64 << 20;
const CLOSED_MARK: &str = "stdin-closed";

pub struct Stdin {
    folder: PathBuf,
    progress: watch::Sender<Progress>,
    appending: Mutex<()>,
    superseded: Notify,
}

#[derive(Clone, Copy)]
struct Progress {
    size: u64,
    fed: u64,
    closed: bool,
}

impl Stdin {
    /// Picks up from what is in the task's input folder.
    pub fn open(folder: &Path, stays_open: bool) -> io::Result<Self> {
        let size = unless_missing(folder.join(STDIN).metadata())?.map_or(0, |file| file.len());
        let progress = Progress { size, fed: 0, closed: !stays_open || folder.join(CLOSED_MARK).exists() };
        Ok(Self {
            folder: folder.to_owned(),
            progress: watch::Sender::new(progress),
            appending: Mutex::default(),
            superseded: Notify::new(),
        })
    }

    /// For once its file has been fetched from the bucket.
    pub fn read_size_again(&self) -> io::Result<()> {
        let size = unless_missing(self.path().metadata())?.map_or(0, |file| file.len());
        self.progress.send_modify(|progress| progress.size = size);
        Ok(())
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(STDIN)
    }

    pub fn size_bytes(&self) -> u64 {
        self.progress.borrow().size
    }

    /// Appends `body`, which starts at `offset` of the whole input. What was received before is skipped,
    /// so a request with an offset can be repeated. `admit` is asked with the size so far and
    /// the bytes to add. Returns the size of the whole.
    pub async fn append(
        &self,
        offset: Option<u64>,
        body: impl Stream<Item = io::Result<Bytes>>,
        close: bool,
        mut admit: impl FnMut(u64, u64) -> Result<(), Error>,
    ) -> Result<u64, Error> {
        if offset.is_some() {
            // It repeats a request whose connection may have died unnoticed, and must not wait for that one.
            self.superseded.notify_waiters();
        }
        let mut superseded = pin!(self.superseded.notified());
        let _turn = self.appending.lock().await;
        let Progress { mut size, closed, .. } = *self.progress.borrow();
        let mut repeated =
            size.checked_sub(offset.unwrap_or(size)).ok_or(Error::OffsetPastEnd { size_bytes: size })?;
        let mut body = pin!(body);
        let mut spool = None;
        loop {
            let next = tokio::select! {
                biased;
                next = body.next() => next,
                () = &mut superseded => Some(Err(io::Error::other("a later request with an offset took its place"))),
            };
            let Some(bytes) = next.transpose().map_err(Error::BodyBroken)? else { break };
            let fresh = bytes.get(repeated as usize..).unwrap_or_default();
            repeated = repeated.saturating_sub(bytes.len() as u64);
            if fresh.is_empty() {
                continue;
            }
            if closed {
                return Err(Error::StdinClosed);
            }
            admit(size, fresh.len() as u64)?;
            let _ =
                self.progress.subscribe().wait_for(|progress| size - progress.fed < MAX_UNREAD_BYTES).await;
            let file = match &mut spool {
                Some(file) => file,
                None => spool.insert(self.open_at(size).await?),
            };
            file.write_all(fresh).await.doing("store standard input")?;
            file.flush().await.doing("store standard input")?;
            size += fresh.len() as u64;
            self.progress.send_modify(|progress| progress.size = size);
        }
        if let Some(file) = spool {
            file.sync_data().await.doing("store standard input")?;
        }
        if close && !closed {
            let folder = self.folder.clone();
            blocking(move || std::fs::File::create(folder.join(CLOSED_MARK)).and_then(|_| sync(&folder)))
                .await?;
            self.progress.send_modify(|progress| progress.closed = true);
        }
        Ok(size)
    }

    /// Not in append mode: a request that broke off may have left bytes past the size that counts.
    async fn open_at(&self, offset: u64) -> io::Result<File> {
        let mut file = File::options().write(true).open(self.path()).await.doing("store standard input")?;
        file.seek(io::SeekFrom::Start(offset)).await?;
        Ok(file)
    }

    /// Sends the whole input, from its start, as it arrives.
    pub async fn feed(&self, stream: &Writer) -> io::Result<()> {
        let mut progress = self.progress.subscribe();
        let mut fed = 0;
        let mut spool = None;
        loop {
            let available = progress.wait_for(|progress| progress.size > fed || progress.closed).await;
            let unread = available.map_or(0, |progress| progress.size - fed);
            if unread == 0 {
                stream.end();
                return Ok(());
            }
            let file = match &mut spool {
                Some(file) => file,
                None => spool.insert(File::open(self.path()).await.doing("read standard input")?),
            };
            let mut chunk = vec![0; unread.min(256 << 10) as usize];
            file.read_exact(&mut chunk).await.doing("read standard input")?;
            stream.write(&chunk).await;
            fed += chunk.len() as u64;
            self.progress.send_modify(|progress| progress.fed = fed);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_repeat_takes_over_from_a_request_that_stalled() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("stdin"), "").unwrap();
        let stdin = Stdin::open(folder.path(), true).unwrap();
        let body = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
        let stalled = stdin.append(Some(0), body("abc").chain(stream::pending()), false, |_, _| Ok(()));
        let repeat = stdin.append(Some(0), body("abcdef"), true, |_, _| Ok(()));
        let both = tokio::time::timeout(std::time::Duration::from_secs(9), async {
            tokio::join!(biased; stalled, repeat)
        });
        assert!(matches!(both.await.unwrap(), (Err(Error::BodyBroken(_)), Ok(6))));
    }

    #[tokio::test]
    async fn a_repeated_request_adds_nothing_and_a_close_survives_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("stdin"), "ab").unwrap();
        let send = async |offset, text: &'static str, close| {
            let body = stream::iter(text.as_bytes().chunks(2).map(|chunk| Ok(Bytes::from_static(chunk))));
            Stdin::open(folder.path(), true).unwrap().append(offset, body, close, |_, _| Ok(())).await
        };
        assert_eq!(send(None, "cde", false).await.unwrap(), 5);
        assert!(matches!(send(Some(6), "x", false).await, Err(Error::OffsetPastEnd { size_bytes: 5 })));
        assert_eq!(send(Some(2), "cdefg", true).await.unwrap(), 7);
        assert_eq!(send(Some(2), "cdefg", true).await.unwrap(), 7);
        assert!(matches!(send(None, "h", false).await, Err(Error::StdinClosed)));
        assert_eq!(std::fs::read_to_string(folder.path().join("stdin")).unwrap(), "abcdefg");
    }
}
