//! Masks what a secret's host sends over a WebSocket. A message may be split into different frames, as RFC
//! 6455 lets a proxy do.

use std::io::{self, Cursor};

use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::framing::{aborted, invalid};
use super::mask::Mask;
use crate::gateway::relay::{Reader, Writer, next, send};

const MAX_CONTROL_BYTES: u64 = 125;

pub async fn pass(server: &mut impl Reader, guest: &mut impl Writer, mask: &mut Mask) -> io::Result<()> {
    while let Some((mut header, mut left)) = read_header(server).await? {
        // The RSV bits would mean an extension, and none was offered. A server must not mask its frames.
        if header.rsv1 || header.rsv2 || header.rsv3 || header.mask.is_some() {
            return Err(invalid());
        }
        if let OpCode::Control(_) = header.opcode {
            let mut payload =
                vec![0; Some(left).filter(|left| *left <= MAX_CONTROL_BYTES).ok_or_else(invalid)? as usize];
            server.read_exact(&mut payload).await?;
            mask.mask_in_place(&mut payload);
            send_frame(guest, &header, &payload).await?;
            continue;
        }
        let ends_message = header.is_final;
        loop {
            let bytes = if left == 0 { &[] } else { next(server).await? };
            let length = left.min(bytes.len() as u64) as usize;
            if length == 0 && left > 0 {
                return Err(aborted());
            }
            let mut payload = mask.pass(&bytes[..length]).into_owned();
            server.consume(length);
            left -= length as u64;
            header.is_final = ends_message && left == 0;
            if header.is_final {
                payload.extend(mask.finish());
            }
            send_frame(guest, &header, &payload).await?;
            if left == 0 {
                break;
            }
            header.opcode = OpCode::Data(Data::Continue);
        }
    }
    Ok(())
}

/// Returns a frame's header and its payload's length, or `None` at the end of the stream.
async fn read_header(server: &mut impl Reader) -> io::Result<Option<(FrameHeader, u64)>> {
    let mut bytes = Vec::new();
    while let [byte, ..] = next(server).await? {
        bytes.push(*byte);
        server.consume(1);
        if let Some(header) = FrameHeader::parse(&mut Cursor::new(&bytes)).map_err(|_| invalid())? {
            return Ok(Some(header));
        }
    }
    if bytes.is_empty() { Ok(None) } else { Err(aborted()) }
}

async fn send_frame(guest: &mut impl Writer, header: &FrameHeader, payload: &[u8]) -> io::Result<()> {
    let mut frame = Vec::new();
    header.format(payload.len() as u64, &mut frame).map_err(io::Error::other)?;
    frame.extend(payload);
    send(guest, &frame).await
}
