//! Tasks: a sandbox with one command, from admission to its stored result.

mod access;
mod attempt;
mod error;
mod folders;
mod lifecycle;
mod live;
mod output;
mod queue;
mod service;
mod stdin;
mod submit;
mod uploads;
mod view;

pub use error::Error;
pub use service::{Options, Service, StartError};
pub use view::TaskView;
