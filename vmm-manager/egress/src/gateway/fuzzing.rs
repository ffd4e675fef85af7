//! Exposes the gateway's parsers to the fuzz targets, without its sockets.

pub use super::dns::answer;
pub use super::http::Exchange;
pub use super::opening::{Opening, read};
pub use super::sandbox::Sandbox;
