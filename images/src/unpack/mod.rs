//! Unpacks hostile tar streams into a tree.

mod attributes;
mod compression;
mod entries;
mod paths;
mod tree;

pub(crate) use attributes::{Xattr, read_xattrs};
pub(crate) use compression::Decompressor;
pub(crate) use entries::{Entries, Kind};
pub(crate) use paths::parts;
pub(crate) use tree::{Style, Tree};

#[cfg(test)]
pub(crate) mod tests;
