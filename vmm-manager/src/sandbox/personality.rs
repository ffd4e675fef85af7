//! Gives a guest what its snapshot cannot: the time, randomness of its own, and a name.

use std::time::{Duration, Instant, SystemTime};

use embercell_protocol::message::{Personality, Request};

use super::{Fault, Line};
use crate::util::random_bytes;

/// A guest's clock can be behind by as long as the call that set it took.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

/// Names it after `id`. Returns whether one of the tries was answered soon enough for the clock to be right.
pub async fn personalize(agent: &Line, id: &str, tries: u32) -> Result<bool, Fault> {
    // The end of an id is its random part.
    let hostname = format!("sandbox-{}", &id[id.len() - 8..]);
    for _ in 0..tries {
        let (sent, since_epoch) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let personality = Personality { since_epoch, entropy: random_bytes()?, hostname: hostname.clone() };
        agent.order(Request::Personalize(personality)).await?;
        if sent.elapsed() <= CLOCK_TOLERANCE {
            return Ok(true);
        }
    }
    Ok(false)
}
