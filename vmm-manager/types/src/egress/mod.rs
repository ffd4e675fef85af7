//! What a sandbox may reach, and the record of what it did reach.

pub mod address;
pub mod destination;
pub mod entry;
pub mod ledger;
pub mod limits;
pub mod proxy;
pub mod rules;
pub mod secret;
