//! The input of a command that takes it call by call. Once a call is answered its bytes are in the guest,
//! so the host keeps none, and a saved guest has them all.

use std::cell::{Cell, RefCell};

use bytes::BytesMut;
use embercell_protocol::message::{Failure, FailureKind};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::Notify;

use crate::failure::failure;
use crate::terminal::END_OF_INPUT;

/// A call waits while this much is unread.
const ROOM_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct StdinFeed {
    unread: RefCell<BytesMut>,
    size: Cell<u64>,
    is_closed: Cell<bool>,
    changed: Notify,
}

impl StdinFeed {
    /// Queues `bytes`, less any that it has had before. Returns the size of the whole input.
    pub async fn accept(&self, offset: u64, bytes: &[u8], close: bool) -> Result<u64, Failure> {
        loop {
            let known = self.size.get().checked_sub(offset);
            let known = known.ok_or_else(|| failure(FailureKind::Internal, "the input has a gap"))?;
            let fresh = bytes.get(known as usize..).unwrap_or_default();
            if !fresh.is_empty() && self.is_closed.get() {
                return Err(failure(FailureKind::Closed, "its input is closed"));
            }
            if fresh.is_empty() || self.unread.borrow().len() < ROOM_BYTES {
                self.unread.borrow_mut().extend_from_slice(fresh);
                self.size.update(|size| size + fresh.len() as u64);
                self.is_closed.update(|is_closed| is_closed || close);
                self.changed.notify_waiters();
                return Ok(self.size.get());
            }
            self.changed.notified().await;
        }
    }

    /// Passes the input on until it ends, the process stops reading, or it has `exited`.
    pub async fn write_to(&self, mut pipe: pipe::Sender, is_terminal: bool, exited: impl Future) {
        let writing = async {
            loop {
                let bytes = self.unread.take();
                self.changed.notify_waiters();
                match bytes.is_empty() {
                    false => pipe.write_all(&bytes).await?,
                    true if !self.is_closed.get() => self.changed.notified().await,
                    true if is_terminal => return pipe.write_all(&[END_OF_INPUT]).await,
                    true => return Ok(()),
                }
            }
        };
        tokio::select! {
            _ = writing => {}
            _ = exited => {}
        }
        self.close();
    }

    /// Ends the input, and fails the calls that wait for room.
    pub fn close(&self) {
        self.is_closed.set(true);
        self.changed.notify_waiters();
    }
}
