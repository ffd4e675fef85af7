//! Tasks: a sandbox with one command, from admission to its stored result.

mod access;
mod admission;
mod adoption;
mod attempt;
mod build;
mod custody;
mod disk;
mod folders;
mod images;
mod imports;
mod lifecycle;
mod live;
mod output;
mod permits;
mod proof;
mod pull;
mod queue;
mod quotas;
mod receipts;
mod refusals;
mod retention;
mod revocation;
mod service;
mod state_lock;
mod status;
mod stdin;
mod submit;
mod turns;
mod uploads;
mod view;

use crate::error::Error;
pub(crate) use folders::Folders;
pub use revocation::KeyWatch;
pub use service::{Options, Parting, Service, StartError};
pub use status::{Status, TaskCounts};
pub use view::TaskView;
