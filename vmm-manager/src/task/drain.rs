//! Delivers what a workload has sent to the network and that is still on its way, before its guest is halted.

use std::time::Duration;

use embercell_runtime::guest::Guest;

use crate::egress::EgressSession;

/// After this, what has not left is cut, and the egress record says so.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(30);
/// For work that was cancelled or has timed out.
pub const SHORT_DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// It kills all that still runs, since a socket sends its last bytes only for as long as its kernel lives.
pub async fn drain_egress(sandbox: &Guest, session: &EgressSession, limit: Duration) {
    if !session.has_been_used() {
        return;
    }
    let draining = sandbox.guard(async {
        if sandbox.kill_all().await {
            session.drain().await;
        }
        Ok(())
    });
    sandbox.client().monitor().timeout(limit, draining).await;
}
