//! How a sandbox fails, through no fault of its command.

use std::io;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Fault {
    #[error("the sandbox did not start: {0}")]
    Start(String),
    #[error("the sandbox was lost: {0}")]
    Lost(String),
    #[error("the sandbox's agent misbehaved: {0}")]
    Agent(String),
    #[error("the host failed: {0}")]
    Host(String),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Host(error.to_string())
    }
}

pub fn not_started(error: io::Error) -> Fault {
    Fault::Start(error.to_string())
}
