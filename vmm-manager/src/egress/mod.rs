//! The daemon's side of egress: it keeps a gateway running, and tells it what each sandbox may do.

pub mod check;
mod gateway;
mod journal;
mod session;

pub use gateway::Gateway;
pub use journal::Journal;
pub use session::Session;
