//! The server's own limits, its OpenAPI document, and E2B's protocol. No runtime has a part in those, so gVisor serves.

mod document;
mod e2b;
mod limits;
