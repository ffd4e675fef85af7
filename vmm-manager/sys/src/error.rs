//! Says what was being done when the operating system refused.

use std::fmt::Display;
use std::io;
use std::path::Path;

pub trait IoContext<T> {
    /// Turns the error into "cannot `action`: cause", keeping its kind.
    fn doing(self, action: impl Display) -> io::Result<T>;

    /// Turns the error into "cannot `verb` `path`: cause", keeping its kind.
    fn at(self, verb: &str, path: &Path) -> io::Result<T>
    where
        Self: Sized,
    {
        self.doing(format_args!("{verb} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action}: {error}"))
        })
    }
}

/// Treats a missing file as an answer, not a failure.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
