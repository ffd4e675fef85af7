//! Tasks: a sandbox with one command, from admission to its stored result.

mod access;
mod attempt;
mod folders;
mod lifecycle;
mod live;
mod output;
mod permits;
mod proof;
mod queue;
mod quotas;
mod revocation;
mod service;
mod status;
mod stdin;
mod submit;
mod uploads;
mod view;

use crate::error::Error;
pub use revocation::KeyWatch;
pub use service::{Options, Service, StartError};
pub use status::{Status, TaskCounts};
pub use view::TaskView;
