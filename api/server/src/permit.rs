//! The permit that counts a connection against `http.connections`.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;

/// A handler that takes over an upgraded connection must keep the permit.
#[derive(Clone)]
pub struct ConnectionPermit(#[expect(dead_code, reason = "it is only held")] pub Arc<OwnedSemaphorePermit>);
