//! Wires the components together, runs their background loops, reloads the config and shuts down.

mod backup;
mod health;
mod lifecycle;
mod loops;
mod proof;
mod recovery;
mod reload;
mod retention;
mod scrape;
mod status;
mod supervisor;
mod uninstall;
mod wiring;

pub use self::backup::{Copied, back_up};
pub use self::health::Health;
pub use self::lifecycle::{Daemon, ShutdownMode};
pub use self::proof::Prover;
pub use self::reload::{ReloadError, Reloader};
pub use self::status::Status;
pub use self::uninstall::Uninstall;
pub use self::wiring::Options;
pub use crate::scheduler::TaskCounts;
