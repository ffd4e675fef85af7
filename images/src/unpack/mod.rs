//! Unpacks hostile tar streams into a tree.

mod attributes;
mod compression;
mod entries;
mod labels;
mod paths;
mod tree;

pub(crate) use compression::Expander;
pub(crate) use entries::{Entries, Kind};
pub(crate) use labels::exchange_labels;
pub use labels::{LABEL, list_paths_to_label};
pub(crate) use paths::parts;
pub(crate) use tree::{Style, Tree};

#[cfg(test)]
pub(crate) mod tests;
