//! The API's requests and records for long-lived sandboxes and their commands, files, ports and snapshots.

mod record;
mod request;

pub use self::record::*;
pub use self::request::*;
