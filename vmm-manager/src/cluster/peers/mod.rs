//! Connections between nodes, under TLS in which each side proves that it is a node.
//!
//! Each start makes a key that never leaves memory, and puts its certificate in the database. So to pose as a node
//! takes the right to write there, and there is nothing to issue, copy or renew.

mod identity;
mod links;
mod remote;

pub use self::identity::Identity;
pub use self::links::{Links, PeerBody};
pub use self::remote::{PeerListener, RemoteNode};
