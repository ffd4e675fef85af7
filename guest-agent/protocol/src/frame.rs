//! Framing: a little-endian `u32` length, then that many bytes of postcard.

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

/// Room for the largest command line and environment that Linux accepts.
pub const MAX_FRAME_BYTES: usize = 2 << 20;

/// The most payload that a sender puts in one frame, so that streams take turns.
pub const CHUNK_BYTES: usize = 60 << 10;

/// Chosen by the host, and never reused within a sandbox.
pub type StreamId = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Frame<M> {
    Message(M),
    Stream(StreamId, StreamFrame),
    /// The first frame on a connection. It tells the agent which one of a race the host chose.
    Attach,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum StreamFrame {
    Data {
        offset: u64,
        bytes: Bytes,
    },
    /// A message of its own, because vsock cannot half-close.
    End {
        offset: u64,
    },
    /// The reader is done with everything before `offset`.
    Ack {
        offset: u64,
    },
}

/// Appends one framed value to `out`.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) -> Result<(), Error> {
    let body = postcard::to_stdvec(value).map_err(|_| Error::Violation("a frame cannot be encoded"))?;
    if body.len() > MAX_FRAME_BYTES {
        return Err(Error::Violation("a frame is too long"));
    }
    out.extend_from_slice(&(body.len() as u32).to_le_bytes());
    out.extend_from_slice(&body);
    Ok(())
}

/// Takes one value off the front of `buffer`. `None` means that more bytes are needed.
pub fn decode<T: DeserializeOwned>(buffer: &mut BytesMut) -> Result<Option<T>, Error> {
    let Some((length, rest)) = buffer.split_first_chunk::<4>() else { return Ok(None) };
    let length = u32::from_le_bytes(*length) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(Error::Violation("a frame is too long"));
    }
    let Some(body) = rest.get(..length) else { return Ok(None) };
    let Ok((value, [])) = postcard::take_from_bytes(body) else {
        return Err(Error::Violation("a frame is malformed"));
    };
    buffer.advance(4 + length);
    Ok(Some(value))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::Answer;
    use crate::message::Call;
    use crate::message::Exit;
    use crate::message::Reply;
    use crate::message::Request;
    use crate::message::Status;

    fn encoded(value: &impl Serialize) -> Vec<u8> {
        let mut out = Vec::new();
        encode(value, &mut out).unwrap();
        out
    }

    #[test]
    fn the_bytes_on_the_wire_stay_as_they_are() {
        let data = StreamFrame::Data { offset: 300, bytes: Bytes::from_static(b"hi") };
        assert_eq!(encoded(&Frame::<Call>::Stream(5, data)), b"\x08\0\0\0\x01\x05\x00\xac\x02\x02hi");
        assert_eq!(encoded(&Frame::<Call>::Attach), b"\x01\0\0\0\x02");
        let call = Call { id: 9, request: Request::Kill { process: 3 } };
        assert_eq!(encoded(&Frame::Message(call)), b"\x04\0\0\0\x00\x09\x04\x03");
        let exit = Exit { status: Status::Signal(9), out_of_memory: true, was_stopped: false };
        let answer = Answer { id: 9, reply: Reply::Exited(exit) };
        assert_eq!(encoded(&Frame::Message(answer)), b"\x07\0\0\0\x00\x09\x02\x01\x09\x01\x00");
    }

    #[test]
    fn every_prefix_is_incomplete_and_none_is_invalid() {
        let frame = Frame::<Answer>::Stream(1, StreamFrame::Data { offset: 0, bytes: vec![7; 200].into() });
        let bytes = encoded(&frame);
        for length in 0..bytes.len() {
            assert_eq!(decode::<Frame<Answer>>(&mut bytes[..length].into()).unwrap(), None);
        }
        assert_eq!(decode(&mut bytes[..].into()).unwrap(), Some(frame));
    }

    #[test]
    fn a_huge_length_is_refused_before_its_body_arrives() {
        let length = (MAX_FRAME_BYTES as u32 + 1).to_le_bytes();
        assert!(decode::<Frame<Answer>>(&mut length[..].into()).is_err());
    }

    #[test]
    fn bytes_after_the_value_are_refused() {
        assert!(decode::<Frame<Answer>>(&mut b"\x02\0\0\0\x02\x00"[..].into()).is_err());
    }

    proptest! {
        #[test]
        fn a_whole_frame_of_noise_is_taken_or_refused(body in prop::collection::vec(any::<u8>(), 0..40)) {
            let mut buffer = BytesMut::from(&(body.len() as u32).to_le_bytes()[..]);
            buffer.extend_from_slice(&body);
            if let Ok(frame) = decode::<Frame<Answer>>(&mut buffer) {
                prop_assert!(frame.is_some() && buffer.is_empty());
            }
        }
    }
}
