//! A frame of a Connect stream: a flag byte, a big-endian length and one message.

use bytes::{Buf, Bytes, BytesMut};

pub const LAST: u8 = 2;
const HEAD_BYTES: usize = 5;
const MAX_FRAME_BYTES: usize = 8 << 20;

pub fn encode(flags: u8, message: &[u8]) -> Bytes {
    [&[flags][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// Takes one message off the front of `buffer`, if a whole one is there.
pub fn take(buffer: &mut BytesMut) -> Result<Option<BytesMut>, &'static str> {
    let Some([flags, length @ ..]) = buffer.first_chunk::<HEAD_BYTES>().copied() else { return Ok(None) };
    let length = u32::from_be_bytes(length) as usize;
    if flags != 0 || length > MAX_FRAME_BYTES {
        return Err("a frame must be uncompressed, and at most 8 MiB");
    }
    if buffer.len() < HEAD_BYTES + length {
        return Ok(None);
    }
    buffer.advance(HEAD_BYTES);
    Ok(Some(buffer.split_to(length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_once_it_is_whole_and_a_huge_one_is_not_waited_for() {
        let whole = encode(0, b"{}");
        let mut buffer = BytesMut::new();
        for (index, byte) in whole.iter().enumerate() {
            buffer.extend([byte]);
            assert_eq!(take(&mut buffer).unwrap().is_some(), index == whole.len() - 1);
        }
        assert!(buffer.is_empty());
        for head in [[0, 0xff, 0xff, 0xff, 0xff], [LAST, 0, 0, 0, 2]] {
            assert!(take(&mut BytesMut::from(&head[..])).is_err());
        }
    }
}
