//! The helpers that move files. Each is a process of its own under the workload's profile, so that a
//! link which the workload planted leads nowhere that the workload could not go.

mod call;
mod entry;
mod export;
mod paths;
mod read;
mod replace;
mod replies;
mod staging;
mod watch;
mod write;

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read};
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use embercell_protocol::frame::{self, CHUNK_BYTES, MAX_FRAME_BYTES};

pub const WRITE_HELPER: &str = "write-files";
pub const READ_HELPER: &str = "read-files";
pub const EXPORT_HELPER: &str = "export-root";
pub const CALL_HELPER: &str = "file-call";

pub fn run_helper() -> Result<()> {
    let input = &mut io::BufReader::with_capacity(CHUNK_BYTES, io::stdin());
    match std::env::args().nth(1).as_deref() {
        Some(WRITE_HELPER) => {
            while let Some(mut record) = next_frame(input)? {
                write::store(frame::decode(&mut record)?.context("a record is cut short")?, input)?;
            }
            Ok(())
        }
        Some(READ_HELPER) => {
            let selection = frame::decode(&mut next_frame(input)?.unwrap_or_default())?;
            read::send(&selection.context("no files were named")?, BufWriter::new(io::stdout()))
        }
        Some(EXPORT_HELPER) => {
            let mut hidden_xattrs = Vec::new();
            while let Some(mut record) = next_frame(input)? {
                hidden_xattrs.push(frame::decode(&mut record)?.context("a record is cut short")?);
            }
            export::send(hidden_xattrs.into_iter().collect())
        }
        Some(CALL_HELPER) => {
            let call = frame::decode(&mut next_frame(input)?.unwrap_or_default())?;
            Ok(call::carry_out(call.context("no call was made")?, input)?)
        }
        _ => bail!("this program runs as PID 1 of an Embercell sandbox"),
    }
}

/// Not through `Stdout`, which would search every byte for a line's end.
fn binary_stdout() -> io::Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(CHUNK_BYTES, File::from(io::stdout().as_fd().try_clone_to_owned()?)))
}

/// Reads one frame and no further, because raw bytes may follow it.
fn next_frame(input: &mut impl BufRead) -> Result<Option<BytesMut>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut prefix = [0; 4];
    input.read_exact(&mut prefix)?;
    let length = u32::from_le_bytes(prefix);
    ensure!(length as usize <= MAX_FRAME_BYTES, "a record is too long");
    let mut frame = prefix.to_vec();
    input.take(length.into()).read_to_end(&mut frame)?;
    Ok(Some(frame.as_slice().into()))
}
