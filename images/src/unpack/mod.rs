//! Unpacks hostile tar streams into a tree.

mod attributes;
mod compression;
mod entries;
mod inherit;
mod paths;
mod tree;

pub(crate) use compression::Expander;
pub(crate) use entries::{Entries, Kind};
pub(crate) use inherit::inherit_xattrs;
pub(crate) use paths::parts;
pub(crate) use tree::{Style, Tree};

#[cfg(test)]
pub(crate) mod tests;
