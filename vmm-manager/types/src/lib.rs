//! Embercell's requests, records and ids. It does no I/O.

pub mod accounts;
pub mod digest;
pub mod egress;
pub mod image;
pub mod image_config;
pub mod moment;
pub mod node;
pub mod oci;
pub mod receipt;
pub mod record;
pub mod reference;
pub mod request;
pub mod sandbox;
pub mod tenancy;
pub mod text;
pub mod time;
pub mod usage;
pub mod visibility;
