//! How much traffic the gateway lets one sandbox have.

use serde::{Deserialize, Serialize};

/// The network limits for one sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub connections: u32,
    pub connections_per_second: u32,
    pub dns_queries_per_second: u32,
    pub bytes_per_second: u64,
}
