//! The daemon's side of egress: it keeps a gateway running, and tells it what each instance may do.

mod counters;
mod gateway;
mod grant;
mod journal;
mod session;
mod tokens;

pub use self::counters::EgressCounters;
pub use self::gateway::Gateway;
pub use self::grant::EgressGrant;
pub use self::journal::{GivenAddresses, Journal};
pub use self::session::EgressSession;
pub use self::tokens::Tokens;
