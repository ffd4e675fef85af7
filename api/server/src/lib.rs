//! The HTTP server.
//!
//! `server` accepts connections, and `front` gives each request to one of `native` (Embercell's API), `e2b`
//! (E2B's API), `ports` (a guest's own servers) and `console` (the status page). In a fleet, `relay` passes a
//! request to the node that can answer it. The other modules are extractors and middleware that these share.

mod access_log;
mod attachment;
mod auth;
mod body;
mod connection;
mod console;
mod e2b;
mod front;
mod hops;
pub mod json_bounds;
mod native;
mod peers;
mod permit;
mod ports;
mod problem;
mod query;
mod refusals;
mod relay;
mod sandbox_call;
mod server;
pub mod tls;

use std::sync::Arc;

use axum::extract::State;
use embercell_vmm_manager::daemon::Daemon;

use crate::body::Payload;
use crate::problem::Problem;

pub use self::native::HostApi;
pub use self::server::serve;

type App = State<Arc<Daemon>>;
