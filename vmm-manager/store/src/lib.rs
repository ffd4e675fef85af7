//! The database: SQLite for one host, and PostgreSQL for a fleet. All SQL is in this crate.
//!
//! [`Store`] hands out a repository for each kind of record. The repositories share a `Context`, whose `Database`
//! runs their statements, either through `postgres` or through the batching `writer` for SQLite.

mod access_changes;
pub mod audit;
mod audit_log;
pub mod bucket;
mod conditions;
mod context;
mod database;
mod error;
mod fleet;
mod formats;
mod idempotency;
mod images;
mod keys;
mod losses;
mod move_in;
mod names;
mod postgres;
mod postgres_session;
mod sandboxes;
mod secrets;
mod snapshots;
mod sql;
mod step;
mod store;
mod tasks;
mod tenants;
#[cfg(test)]
mod tests;
mod unfinished;
mod uploads;
mod usage;
mod writer;

pub use self::access_changes::Changed;
pub use self::error::StoreError;
pub use self::fleet::leases::Lease;
pub use self::fleet::notices::{Notice, Notices};
pub use self::fleet::placements::{Arrival, Placement, QuotaReservation};
pub use self::idempotency::Idempotency;
pub use self::sandboxes::{SandboxFilter, SandboxRow};
pub use self::secrets::StoredSecret;
pub use self::store::Store;
pub use self::tasks::Filter;
pub use self::unfinished::Unfinished;
