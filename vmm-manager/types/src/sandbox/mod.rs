//! Long-lived sandboxes, their commands, files, ports and snapshots, as callers spell and see them.

mod record;
mod request;

pub use self::record::*;
pub use self::request::*;
