//! A connection's place among `http.connections`.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

/// Whoever takes an upgraded connection over keeps it.
#[derive(Clone)]
pub struct ConnectionPermit(#[expect(dead_code, reason = "it is only held")] pub Arc<OwnedSemaphorePermit>);
