//! The tables that only a fleet has. Their SQL is PostgreSQL's own.

pub mod catalog;
pub mod imports;
pub mod leases;
pub mod nodes;
pub mod notices;
pub mod placements;
pub mod queue;
pub mod settings;
