//! What the request side and the response side of a connection share.

use embercell_types::egress::destination::Destination;
use tokio::sync::oneshot;

use super::mask::MaskedValue;
use crate::gateway::sandbox::Sandbox;
use crate::gateway::splice::Splice;

#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub destination: &'a Destination,
    pub sandbox: &'a Sandbox,
    /// True if the gateway terminated TLS and verified the server. Only then are secrets inserted.
    pub is_terminated: bool,
    pub splice: Option<Splice<'a>>,
}

/// What the response side needs to know about a request.
#[derive(Default)]
pub struct Expected {
    pub is_head: bool,
    /// The client speaks HTTP/1.1.
    pub knows_chunks: bool,
    /// Signalled if the server switches protocols, and otherwise dropped.
    pub upgrade: Option<oneshot::Sender<()>>,
    /// The encoded forms of the secrets that were inserted into the request.
    pub masked: Vec<MaskedValue>,
}
