//! Decompresses a reply so that it can be masked, when a secret's host uses gzip although it was asked not
//! to.

use std::borrow::Cow;
use std::io::{self, Write};

use flate2::write::MultiGzDecoder;

use super::framing::{Filter, invalid};
use super::mask::Mask;

/// How much input is decompressed at a time. Deflate expands by a factor of at most 1032, so this bounds each
/// step's output.
const STEP_BYTES: usize = 64;
const ENOUGH_BYTES: usize = 32 << 10;

pub struct Gunzip<'a> {
    decoder: MultiGzDecoder<Vec<u8>>,
    mask: &'a mut Mask,
}

impl<'a> Gunzip<'a> {
    pub fn new(mask: &'a mut Mask) -> Self {
        Self { decoder: MultiGzDecoder::new(Vec::new()), mask }
    }

    fn take_output(&mut self) -> Vec<u8> {
        self.mask.pass(&std::mem::take(self.decoder.get_mut())).into_owned()
    }
}

impl Filter for Gunzip<'_> {
    fn take<'a>(&mut self, piece: &'a [u8]) -> io::Result<(usize, Cow<'a, [u8]>)> {
        let mut taken = 0;
        for step in piece.chunks(STEP_BYTES) {
            self.decoder.write_all(step).map_err(|_| invalid())?;
            taken += step.len();
            if self.decoder.get_ref().len() >= ENOUGH_BYTES {
                break;
            }
        }
        // Flush now, so that a stream of events is not delayed.
        self.decoder.flush().map_err(|_| invalid())?;
        Ok((taken, self.take_output().into()))
    }

    fn end(&mut self, trailers: &mut [u8]) -> io::Result<Vec<u8>> {
        self.decoder.try_finish().map_err(|_| invalid())?;
        Ok([self.take_output(), self.mask.end(trailers)?].concat())
    }
}
