//! Proxies the HTTP/1 traffic that the gateway can read. It follows each message's framing and changes little
//! else. Both directions run at once, so interim and early responses, pipelining and closing work as on a
//! direct connection.

mod exchange;
mod framing;
mod gzip;
mod inject;
mod mask;
mod requests;
mod responses;
mod websocket;

use std::io;

use embercell_types::egress::ledger::Failure;
use tokio::sync::mpsc;

use super::relay::{self, DOWN_BYTES, Stream, UP_BYTES};

pub use self::exchange::Exchange;

/// How many requests may await a response before the client has to wait.
const MAX_PIPELINED: usize = 16;

impl Exchange<'_> {
    pub async fn run(
        self,
        guest: impl Stream,
        server: impl Stream,
        guest_gone: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let (mut from_guest, mut to_guest) = relay::halves(guest, UP_BYTES);
        let (mut from_server, mut to_server) = relay::halves(server, DOWN_BYTES);
        let (expect, expected) = mpsc::channel(MAX_PIPELINED);
        let up =
            async { requests::pass(self, &mut from_guest, &mut to_server, expect).await.map(|()| to_server) };
        let down = async {
            responses::pass(self, &mut from_server, &mut to_guest, expected).await.map(|()| to_guest)
        };
        relay::both_ways(up, down, guest_gone).await.inspect_err(|error| {
            if error.kind() == io::ErrorKind::InvalidData {
                self.sandbox.note(self.destination, |row| row.fail(Failure::HttpInvalid));
            }
        })
    }
}
