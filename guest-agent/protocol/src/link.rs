//! Carries messages and streams over whichever connection is current. Both sides run this same code.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};

use crate::Error;
use crate::frame::{self, CHUNK_BYTES, Frame, StreamFrame, StreamId};
use crate::stream::{Receiver, Sender};

/// Linux spreads a larger vsock write over several descriptors. If the host's socket fills up between
/// two of them, Firecracker sends the first ones twice.
const MAX_WRITE_BYTES: usize = 31 << 10;

/// The streams of one sandbox. They outlive connections.
#[derive(Clone, Default)]
pub struct Link(Arc<Shared>);

#[derive(Default)]
struct Shared {
    streams: Mutex<Streams>,
    /// Wakes the connection: there is something to send.
    sendable: Notify,
    /// Wakes readers and writers: the peer sent something.
    arrived: Notify,
}

#[derive(Default)]
struct Streams {
    senders: BTreeMap<StreamId, Sender>,
    receivers: BTreeMap<StreamId, Receiver>,
}

impl Link {
    /// Opens the sending end of a stream. The peer must have opened its end before bytes reach it.
    pub fn writer(&self, id: StreamId) -> Writer {
        self.open_writer(id, Sender::default())
    }

    pub fn reader(&self, id: StreamId) -> Reader {
        self.open_reader(id, Receiver::default())
    }

    /// Reopens a stream that an earlier link began. Write it from its start: what the peer has is not sent again.
    pub fn resume_writer(&self, id: StreamId) -> Writer {
        self.open_writer(id, Sender::resumed())
    }

    /// Reopens a stream that an earlier link began. Call it before there is a connection.
    pub fn resume_reader(&self, id: StreamId, offset: u64) -> Reader {
        self.open_reader(id, Receiver::resumed(offset))
    }

    fn open_writer(&self, id: StreamId, sender: Sender) -> Writer {
        self.streams().senders.insert(id, sender);
        Writer { link: self.clone(), id }
    }

    fn open_reader(&self, id: StreamId, receiver: Receiver) -> Reader {
        self.streams().receivers.insert(id, receiver);
        Reader { link: self.clone(), id }
    }

    /// Serves one connection until it fails, and says why. Dropping the future loses no stream data.
    pub async fn run<Out: Serialize, In: DeserializeOwned>(
        &self,
        connection: impl AsyncRead + AsyncWrite,
        outbox: mpsc::UnboundedReceiver<Out>,
        on_frame: impl FnMut(Option<In>),
    ) -> Error {
        {
            let mut streams = self.streams();
            streams.senders.values_mut().for_each(Sender::reconnect);
            streams.receivers.values_mut().for_each(Receiver::reconnect);
        }
        let (input, output) = tokio::io::split(connection);
        let Err(error) = tokio::select! {
            ended = self.receive(input, on_frame) => ended,
            ended = self.send(output, outbox) => ended,
        };
        error
    }

    async fn receive<In: DeserializeOwned>(
        &self,
        mut input: impl AsyncRead + Unpin,
        mut on_frame: impl FnMut(Option<In>),
    ) -> Result<std::convert::Infallible, Error> {
        let mut buffer = BytesMut::new();
        loop {
            while let Some(frame) = frame::decode(&mut buffer)? {
                on_frame(match frame {
                    Frame::Message(message) => Some(message),
                    Frame::Stream(id, frame) => self.deliver(id, frame).map(|()| None)?,
                    Frame::Attach => return Err(Error::Violation("it attached twice")),
                });
            }
            buffer.reserve(CHUNK_BYTES);
            if input.read_buf(&mut buffer).await? == 0 {
                return Err(Error::Closed);
            }
        }
    }

    /// Frames for a stream that is not open are dropped: this side may just have closed it.
    fn deliver(&self, id: StreamId, frame: StreamFrame) -> Result<(), Error> {
        let mut streams = self.streams();
        let delivered = match frame {
            StreamFrame::Data { offset, bytes } => {
                streams.receivers.get_mut(&id).map(|receiver| receiver.receive(offset, &bytes))
            }
            StreamFrame::End { offset } => {
                streams.receivers.get_mut(&id).map(|receiver| receiver.end(offset))
            }
            StreamFrame::Ack { offset } => {
                streams.senders.get_mut(&id).map(|sender| sender.acknowledge(offset))
            }
        };
        self.0.arrived.notify_waiters();
        delivered.unwrap_or(Ok(()))
    }

    async fn send<Out: Serialize>(
        &self,
        mut output: impl AsyncWrite + Unpin,
        mut outbox: mpsc::UnboundedReceiver<Out>,
    ) -> Result<std::convert::Infallible, Error> {
        let mut batch = Vec::new();
        loop {
            while let Ok(message) = outbox.try_recv() {
                frame::encode(&Frame::Message(message), &mut batch)?;
            }
            for (id, frame) in self.one_frame_from_each_stream() {
                frame::encode(&Frame::<Out>::Stream(id, frame), &mut batch)?;
            }
            if batch.is_empty() {
                tokio::select! {
                    Some(message) = outbox.recv() => frame::encode(&Frame::Message(message), &mut batch)?,
                    () = self.0.sendable.notified() => {}
                }
            } else {
                for part in batch.chunks(MAX_WRITE_BYTES) {
                    output.write_all(part).await?;
                }
                batch.clear();
            }
        }
    }

    fn one_frame_from_each_stream(&self) -> Vec<(StreamId, StreamFrame)> {
        let Streams { senders, receivers } = &mut *self.streams();
        let acks = receivers.iter_mut().filter_map(|(id, receiver)| Some((*id, receiver.next_frame()?)));
        let data = senders.iter_mut().filter_map(|(id, sender)| Some((*id, sender.next_frame()?)));
        acks.chain(data).collect()
    }

    fn streams(&self) -> MutexGuard<'_, Streams> {
        self.0.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tries again each time that something arrives from the peer.
    async fn until<T>(&self, mut attempt: impl FnMut(&mut Streams) -> Option<T>) -> T {
        loop {
            let arrived = pin!(self.0.arrived.notified());
            if let Some(value) = attempt(&mut self.streams()) {
                return value;
            }
            arrived.await;
        }
    }
}

/// The sending end of a stream. Dropping it abandons what the peer has not yet received.
pub struct Writer {
    link: Link,
    id: StreamId,
}

impl Writer {
    /// Waits while the window is full.
    pub async fn write(&self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let push = |streams: &mut Streams| Some(streams.senders.get_mut(&self.id)?.push(bytes));
            let taken = self.link.until(|streams| push(streams).filter(|taken| *taken > 0)).await;
            bytes = &bytes[taken..];
            self.link.0.sendable.notify_one();
        }
    }

    pub fn end(&self) {
        if let Some(sender) = self.link.streams().senders.get_mut(&self.id) {
            sender.end();
        }
        self.link.0.sendable.notify_one();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.link.streams().senders.remove(&self.id);
    }
}

/// The receiving end of a stream.
pub struct Reader {
    link: Link,
    id: StreamId,
}

impl Reader {
    /// The next bytes, or `None` at the end. Asking for more is what acknowledges the bytes before.
    pub async fn next(&mut self) -> Option<Bytes> {
        if self.link.streams().receivers.get_mut(&self.id)?.release() {
            self.link.0.sendable.notify_one();
        }
        let bytes = self.link.until(|streams| streams.receivers.get_mut(&self.id)?.take()).await;
        (!bytes.is_empty()).then_some(bytes)
    }

    /// Whether bytes are missing between where it was resumed and what it has read since.
    pub fn has_skipped(&self) -> bool {
        self.link.streams().receivers.get(&self.id).is_some_and(|receiver| receiver.has_skipped)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.link.streams().receivers.remove(&self.id);
    }
}
