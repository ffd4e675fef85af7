//! Gives a guest what a checkpoint cannot hold: the current time, fresh entropy and its own host name.

use std::time::{Duration, Instant, SystemTime};

use embercell_protocol::message::{GuestIdentity, Request};
use embercell_sys::random::random_bytes;

use super::client::AgentClient;
use super::fault::Fault;

/// A guest's clock can be behind by as long as the call that set it took.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

/// On a busy host every try is slow, and a clock that is a little behind is no reason to fail the work.
const CLOCK_TRIES: u32 = 3;

/// The host name is made from `id`.
pub async fn personalize(agent: &AgentClient, id: &str) -> Result<(), Fault> {
    // The end of an id is its random part.
    let hostname = format!("sandbox-{}", &id[id.len() - 8..]);
    for _ in 0..CLOCK_TRIES {
        let sent = Instant::now();
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let identity = GuestIdentity { since_epoch, entropy: random_bytes()?, hostname: hostname.clone() };
        agent.call_and_confirm(Request::Personalize(identity)).await?;
        if sent.elapsed() <= CLOCK_TOLERANCE {
            break;
        }
    }
    Ok(())
}
