//! Embercell's host side, free of routes. `docs/architecture.md` describes the whole.
//!
//! Each component keeps its state private, is handed only what it uses, and imports only those before it:
//! `tenants`, `scheduler`, `cluster`, `quotas`, `images`, `uploads`, `admission`, `instance`, `tasks`, `imports`,
//! `sandboxes`, `daemon`. The other modules are small, and import no component.

mod admission;
mod capacity;
pub mod cluster;
pub mod daemon;
mod deadline;
mod disk;
pub mod error;
mod folders;
mod idempotency;
pub mod images;
pub mod imports;
mod instance;
mod keyed_semaphore;
pub mod metrics;
mod output_log;
pub mod quotas;
pub mod receipt;
pub mod sandboxes;
mod scheduler;
mod shutdown;
mod table;
pub mod tasks;
pub mod tenants;
#[cfg(test)]
mod testing;
pub mod uploads;
