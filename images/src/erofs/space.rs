//! Allocates the disk's space: whole blocks for content, and parts of blocks for inodes.

use std::collections::VecDeque;
use std::io;

use super::format::{BLOCK, SLOT, SUPERBLOCK_BYTES, SUPERBLOCK_OFFSET};
use crate::rejection::Cause;

/// How many partly filled blocks stay open for inodes. More would pack inodes tighter, but further from their
/// neighbours.
const OPEN_BLOCKS: usize = 16;

pub struct Space {
    pub blocks: u32,
    /// For each block that may take further inodes, the offset at which its free part begins.
    open: VecDeque<u64>,
}

impl Space {
    pub fn new() -> Self {
        Self { blocks: 1, open: [SUPERBLOCK_OFFSET + SUPERBLOCK_BYTES].into() }
    }

    /// Allocates enough blocks for `bytes`, and returns the number of the first.
    pub fn take_blocks(&mut self, bytes: u64) -> io::Result<u32> {
        let end = u32::try_from(bytes.div_ceil(BLOCK)).ok().and_then(|count| self.blocks.checked_add(count));
        let end = end.ok_or_else(|| Cause::TooLarge.because("the image is larger than 16 TiB"))?;
        Ok(std::mem::replace(&mut self.blocks, end))
    }

    /// Allocates an inode and returns its offset. An inode that fits in one block never spans two.
    pub fn take_inode(&mut self, bytes: u64) -> io::Result<u64> {
        let bytes = bytes.next_multiple_of(SLOT);
        if let Some(free) = self.open.iter_mut().find(|free| **free + bytes <= free.next_multiple_of(BLOCK)) {
            *free += bytes;
            return Ok(*free - bytes);
        }
        let offset = u64::from(self.take_blocks(bytes)?) * BLOCK;
        self.open.push_back(offset + bytes);
        self.open.drain(..self.open.len().saturating_sub(OPEN_BLOCKS));
        Ok(offset)
    }
}
