//! The daemon's side of egress: it keeps a gateway running, and tells it what each sandbox may do.

pub mod check;
mod gateway;
mod journal;
mod session;
mod tally;

pub use self::tally::EgressCounters;
pub use gateway::Gateway;
pub use journal::{GivenAddresses, Journal};
pub use session::EgressSession;
