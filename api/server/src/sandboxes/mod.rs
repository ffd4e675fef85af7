//! Long-lived sandboxes. `docs/sandboxes.md` describes these routes.

mod call;
mod commands;
mod files;
mod grants;
mod lifecycle;
mod routes;
mod snapshots;
mod terminal;

pub use self::call::Call;
pub use self::lifecycle::after_waiting;
pub use self::routes::operations;

/// How long an answer waits for what it has started, unless the caller says otherwise.
const USUAL_WAIT_SECONDS: f64 = 60.0;
