//! Makes the failures that the host is answered with.

use embercell_protocol::message::{Failure, FailureKind};

pub fn internal(error: impl Into<anyhow::Error>) -> Failure {
    Failure { kind: FailureKind::Internal, message: format!("{:#}", error.into()) }
}

pub fn failure(kind: FailureKind, message: impl ToString) -> Failure {
    Failure { kind, message: message.to_string() }
}
