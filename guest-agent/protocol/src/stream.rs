//! The two ends of a byte stream, as state machines without I/O.
//!
//! A sender keeps what is not yet acknowledged, at most [`WINDOW_BYTES`], and sends it again on a new
//! connection. A receiver acknowledges only what its reader is done with. So each end holds one window at
//! most, and a stream that nobody reads stops its own writer and no other.
//!
//! A host that has started again resumes its ends. It does not know how far its peer had come, and is told by
//! the first acknowledgement or the first data.

use bytes::{Buf, Bytes, BytesMut};

use crate::Error;
use crate::frame::{CHUNK_BYTES, StreamFrame};

pub const WINDOW_BYTES: usize = 512 << 10;

/// Acknowledging less than this would cost a frame and free little.
const ACK_STEP_BYTES: u64 = WINDOW_BYTES as u64 / 4;

/// No stream gets this far, and sums below it cannot overflow.
const MAX_OFFSET: u64 = 1 << 62;

#[derive(Default)]
pub(crate) struct Sender {
    /// The bytes from `acked` on.
    unacked: BytesMut,
    acked: u64,
    sent: u64,
    ended: bool,
    end_sent: bool,
    is_resumed: bool,
    /// How many of the bytes that are still to be pushed the peer has already.
    ahead: u64,
}

impl Sender {
    /// A sender whose writer begins again at the stream's start.
    pub fn resumed() -> Self {
        Self { is_resumed: true, ..Self::default() }
    }

    fn written(&self) -> u64 {
        self.acked + self.unacked.len() as u64
    }

    /// Takes as much as the window has room for.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        if self.ahead > 0 {
            let known = self.ahead.min(bytes.len() as u64);
            self.ahead -= known;
            return known as usize;
        }
        let taken = bytes.len().min(WINDOW_BYTES - self.unacked.len());
        self.unacked.extend_from_slice(&bytes[..taken]);
        taken
    }

    pub fn end(&mut self) {
        self.ended = true;
    }

    pub fn acknowledge(&mut self, offset: u64) -> Result<(), Error> {
        if offset > self.written() {
            if !self.is_resumed || offset > MAX_OFFSET {
                return Err(Error::Violation("it acknowledged bytes that were never sent"));
            }
            self.ahead += offset - self.written();
            self.unacked.clear();
            (self.acked, self.sent) = (offset, offset);
        }
        if offset > self.acked {
            self.unacked.advance((offset - self.acked) as usize);
            self.acked = offset;
            self.sent = self.sent.max(offset);
        }
        Ok(())
    }

    pub fn reconnect(&mut self) {
        self.sent = self.acked;
        self.end_sent = false;
    }

    pub fn next_frame(&mut self) -> Option<StreamFrame> {
        let offset = self.sent;
        let unsent = &self.unacked[(offset - self.acked) as usize..];
        if let Some(chunk) = unsent.chunks(CHUNK_BYTES).next() {
            self.sent += chunk.len() as u64;
            return Some(StreamFrame::Data { offset, bytes: Bytes::copy_from_slice(chunk) });
        }
        (self.ended && !std::mem::replace(&mut self.end_sent, true)).then_some(StreamFrame::End { offset })
    }
}

#[derive(Default)]
pub(crate) struct Receiver {
    unread: BytesMut,
    received: u64,
    /// The offset up to which the reader has finished with the bytes.
    released: u64,
    acked: u64,
    ended: bool,
    may_skip: bool,
    /// The peer no longer had the bytes at which it was resumed.
    pub has_skipped: bool,
}

impl Receiver {
    /// A receiver whose reader has the bytes before `offset` already.
    pub fn resumed(offset: u64) -> Self {
        Self { received: offset, released: offset, may_skip: true, ..Self::default() }
    }

    fn catch_up(&mut self, offset: u64) {
        if std::mem::take(&mut self.may_skip) && offset > self.received && offset <= MAX_OFFSET {
            (self.received, self.released, self.has_skipped) = (offset, offset, true);
        }
    }

    pub fn receive(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.catch_up(offset);
        let repeated = self.received.checked_sub(offset).ok_or(Error::Violation("a stream has a gap"))?;
        let Some(fresh) = bytes.get(repeated as usize..).filter(|fresh| !fresh.is_empty()) else {
            return Ok(());
        };
        if self.ended {
            return Err(Error::Violation("a stream went on after its end"));
        }
        if self.received + fresh.len() as u64 > self.released + WINDOW_BYTES as u64 {
            return Err(Error::Violation("a stream overran its window"));
        }
        self.unread.extend_from_slice(fresh);
        self.received += fresh.len() as u64;
        Ok(())
    }

    pub fn end(&mut self, offset: u64) -> Result<(), Error> {
        self.catch_up(offset);
        if offset != self.received {
            return Err(Error::Violation("a stream ended at the wrong offset"));
        }
        self.ended = true;
        Ok(())
    }

    /// Releases all that was taken before. Says whether that makes an acknowledgement due.
    pub fn release(&mut self) -> bool {
        self.released = self.received - self.unread.len() as u64;
        self.ack_is_due()
    }

    /// The unread bytes, empty at the end of the stream, or `None` while there is nothing yet.
    pub fn take(&mut self) -> Option<Bytes> {
        (self.ended || !self.unread.is_empty()).then(|| self.unread.split().freeze())
    }

    pub fn reconnect(&mut self) {
        self.acked = 0;
    }

    fn ack_is_due(&self) -> bool {
        self.released - self.acked >= ACK_STEP_BYTES
    }

    pub fn next_frame(&mut self) -> Option<StreamFrame> {
        self.ack_is_due().then(|| {
            self.acked = self.released;
            StreamFrame::Ack { offset: self.acked }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sender_takes_one_window_until_it_is_acknowledged() {
        let mut sender = Sender::default();
        assert_eq!(sender.push(&vec![0; 2 * WINDOW_BYTES]), WINDOW_BYTES);
        assert_eq!(sender.push(b"more"), 0);
        sender.acknowledge(3).unwrap();
        assert_eq!(sender.push(b"more"), 3);
        assert!(sender.acknowledge(u64::MAX).is_err());
    }

    #[test]
    fn a_resumed_receiver_may_skip_once_and_says_so() {
        let mut receiver = Receiver::resumed(2);
        assert!(Receiver::resumed(2).receive(u64::MAX, b"a").is_err());
        receiver.receive(5, b"fg").unwrap();
        assert!(receiver.has_skipped && receiver.receive(8, b"i").is_err());
        assert_eq!(receiver.take().unwrap(), "fg");
    }

    #[test]
    fn a_receiver_drops_what_it_has_seen() {
        let mut receiver = Receiver::default();
        for (offset, bytes) in [(0, "abc"), (0, "a"), (1, "bcde")] {
            receiver.receive(offset, bytes.as_bytes()).unwrap();
        }
        assert_eq!(receiver.take().unwrap(), "abcde");
    }

    #[test]
    fn a_receiver_refuses_gaps_overruns_and_false_ends() {
        let mut receiver = Receiver::default();
        assert!(receiver.receive(u64::MAX, b"a").is_err());
        receiver.receive(0, &vec![0; WINDOW_BYTES]).unwrap();
        assert!(receiver.receive(WINDOW_BYTES as u64, b"a").is_err());
        assert!(receiver.end(1).is_err());
        receiver.end(WINDOW_BYTES as u64).unwrap();
        receiver.take();
        receiver.release();
        assert!(receiver.receive(WINDOW_BYTES as u64, b"a").is_err());
    }
}
