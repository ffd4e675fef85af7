//! The store's error, and what a caller can conclude from it.

use std::io;
use std::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the database does not answer")]
    Silent,
    #[error("it is not known whether a commit went through: {0}")]
    Uncertain(Box<StoreError>),
    #[error("database_url: cannot connect: {0}{advice}", advice = tls_advice(.0))]
    Unreachable(Box<StoreError>),
    #[error("this node no longer has its lease")]
    Fenced,
    #[error("the database holds a record that cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("the database has format {format}, which a newer Embercell wrote; this one knows up to {known}")]
    Newer { format: u64, known: usize },
    #[error("{0}")]
    Misplaced(&'static str),
    /// The commit that this transaction shared with others failed.
    #[error(transparent)]
    Batch(Arc<StoreError>),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StoreError {
    pub(crate) fn code(&self) -> Option<String> {
        match self {
            Self::Database(sqlx::Error::Database(error)) => error.code().map(String::from),
            Self::Batch(error) => error.code(),
            _ => None,
        }
    }

    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == io::ErrorKind::StorageFull,
            // SQLITE_FULL, and SQLITE_IOERR_SHMSIZE, for when the log's index cannot grow.
            _ => matches!(self.code().as_deref(), Some("13" | "4874")),
        }
    }

    /// Whether the same statement could succeed a moment later.
    pub(crate) fn is_transient(&self) -> bool {
        use sqlx::Error::{Io, PoolTimedOut, Protocol, Tls};
        // A lost connection, a deadlock, a lack of resources, a shutdown, a standby, and an idle transaction.
        const POSTGRESQL_CODES: [&str; 6] = ["08", "40", "53", "57", "25006", "25P03"];
        let is_listed =
            |code: String| code.len() == 5 && POSTGRESQL_CODES.iter().any(|start| code.starts_with(start));
        matches!(self, Self::Silent | Self::Database(Io(_) | PoolTimedOut | Protocol(_) | Tls(_)))
            || self.code().is_some_and(is_listed)
    }

    /// Whether the caller should try again, here or at another node.
    pub fn is_outage(&self) -> bool {
        self.is_transient() || matches!(self, Self::Uncertain(_) | Self::Fenced)
    }
}

pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// Advice on a failed handshake, to append to its error. sqlx passes most causes on as text alone.
fn tls_advice(error: &StoreError) -> &'static str {
    const ADVICE: [(&str, &str); 5] = [
        ("does not support TLS", "; turn TLS on there, or add sslmode=disable on a network that you trust"),
        ("UnknownIssuer", "; name the authority that signed the server's certificate with sslrootcert=FILE"),
        (
            "not valid for name",
            "; use a name that the certificate has, or sslrootcert=FILE with sslmode=verify-ca",
        ),
        (
            "UnsupportedCertVersion",
            "; the server's certificate is X.509 version 1: issue it again with a subjectAltName",
        ),
        (
            "CaUsedAsEndEntity",
            "; the server's certificate is marked as an authority: issue it again with CA:FALSE",
        ),
    ];
    let said = error.to_string();
    ADVICE.iter().find(|(cause, _)| said.contains(cause)).map_or("", |(_, advice)| advice)
}
