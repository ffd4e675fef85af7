//! The server's own limits, and its OpenAPI document. No runtime has a part in those, so gVisor serves.

mod document;
mod limits;
