//! What a sandbox may reach, and the gateway that takes it there. `docs/networking.md` describes the whole.

pub mod authority;
pub mod gateway;
pub mod resolver;
pub mod stand_ins;
pub mod wire;
