//! The gateway that carries and filters sandboxes' network traffic. See `docs/networking.md`.

pub mod authority;
pub mod gateway;
pub mod resolver;
pub mod synthetic_addresses;
pub mod wire;
