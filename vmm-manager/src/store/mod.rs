//! The database. All SQL is in this module.

mod audit;
mod conditions;
mod idempotency;
mod images;
mod keys;
mod sandboxes;
mod secrets;
mod snapshots;
mod tasks;
mod tenants;
mod uploads;
mod usage;

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

pub use idempotency::Idempotency;
use jiff::Timestamp;
pub use sandboxes::{SandboxFilter, SandboxRow};
use serde::de::DeserializeOwned;
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{Row, SqlitePool};
pub use tasks::{Filter, Unfinished};
use uuid::Uuid;

use crate::policy::lasting::Charter;
use crate::util::make_private_folder;

const FILE: &str = "embercell.db";

/// A database at format `n` has had the first `n` of these. Never change one that was released.
const MIGRATIONS: &[&str] = &[include_str!("migrations/0001.sql"), include_str!("migrations/0002.sql")];

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("the database holds a record that cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("the database has format {0}, which a newer Embercell wrote; this one knows up to {known}", known = MIGRATIONS.len())]
    Newer(i64),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl StoreError {
    pub fn is_disk_full(&self) -> bool {
        // SQLITE_FULL, and SQLITE_IOERR_SHMSIZE, for when the log's index cannot grow.
        const CODES: [&str; 2] = ["13", "4874"];
        match self {
            Self::Database(sqlx::Error::Database(error)) => {
                error.code().is_some_and(|code| CODES.contains(&&*code))
            }
            Self::Io(error) => error.kind() == std::io::ErrorKind::StorageFull,
            _ => false,
        }
    }
}

type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone)]
pub struct Store {
    /// One connection, so that writers queue here and not in SQLite's sleeping busy handler.
    writer: SqlitePool,
    readers: SqlitePool,
    node: String,
}

impl Store {
    pub fn exists(state_dir: &Path) -> bool {
        state_dir.join(FILE).exists()
    }

    /// Safe beside a running daemon.
    pub async fn open(state_dir: &Path) -> Result<Self> {
        make_private_folder(state_dir)?;
        let options = SqliteConnectOptions::new()
            .filename(state_dir.join(FILE))
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            // A commit is on disk before it is acknowledged.
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30));
        let pool =
            |connections| SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
        let writer = pool(1).connect_with(options.clone()).await?;
        let node = migrate(&writer).await?;
        Ok(Self { writer, readers: pool(4).connect_lazy_with(options), node })
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    /// Opens a copy of the database as it is at one moment. Writers go on meanwhile.
    pub async fn copy_to(&self, state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(FILE);
        let path = path.to_str().ok_or_else(|| std::io::Error::other("the path is not UTF-8"))?;
        sqlx::query("VACUUM INTO $1").bind(path).execute(&self.readers).await?;
        Self::open(state_dir).await
    }

    pub async fn check(&self) -> Result<()> {
        sqlx::query("SELECT id FROM nodes").fetch_one(&self.readers).await?;
        Ok(())
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

fn parsed<T: FromStr<Err: std::error::Error + Send + Sync + 'static>>(
    row: &SqliteRow,
    column: &str,
) -> Result<T> {
    Ok(row.try_get::<&str, _>(column)?.parse().map_err(sqlx::Error::decode)?)
}

/// A row's `record` and `charter`.
fn chartered<T: DeserializeOwned>((record, charter): (String, String)) -> Result<(T, Charter)> {
    Ok((serde_json::from_str(&record)?, serde_json::from_str(&charter)?))
}

fn time(row: &SqliteRow, column: &str) -> Result<Option<Timestamp>> {
    let milliseconds: Option<i64> = row.try_get(column)?;
    Ok(milliseconds.map(Timestamp::from_millisecond).transpose().map_err(sqlx::Error::decode)?)
}

/// Brings the database to the newest format, and returns this node's id.
async fn migrate(writer: &SqlitePool) -> Result<String> {
    let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS migrations (format BIGINT PRIMARY KEY)")
        .execute(&mut *transaction)
        .await?;
    let format: i64 = sqlx::query_scalar("SELECT COALESCE(MAX(format), 0) FROM migrations")
        .fetch_one(&mut *transaction)
        .await?;
    let missing = MIGRATIONS.get(format as usize..).ok_or(StoreError::Newer(format))?;
    for (number, migration) in (format + 1..).zip(missing) {
        sqlx::raw_sql(*migration).execute(&mut *transaction).await?;
        sqlx::query("INSERT INTO migrations VALUES ($1)").bind(number).execute(&mut *transaction).await?;
    }
    sqlx::query("INSERT INTO nodes SELECT $1 WHERE NOT EXISTS (SELECT 1 FROM nodes)")
        .bind(Uuid::now_v7().to_string())
        .execute(&mut *transaction)
        .await?;
    let node = sqlx::query_scalar("SELECT id FROM nodes").fetch_one(&mut *transaction).await?;
    transaction.commit().await?;
    Ok(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_database_opens_again_unless_a_newer_release_wrote_it() {
        let folder = tempfile::tempdir().unwrap();
        let first = Store::open(folder.path()).await.unwrap();
        assert_eq!(Store::open(folder.path()).await.unwrap().node, first.node);
        sqlx::query("INSERT INTO migrations VALUES (1000)").execute(&first.writer).await.unwrap();
        sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&first.writer).await.unwrap();
        first.close().await;
        let before = std::fs::read(folder.path().join(FILE)).unwrap();
        assert!(matches!(Store::open(folder.path()).await, Err(StoreError::Newer(1000))));
        assert!(std::fs::read(folder.path().join(FILE)).unwrap() == before);
    }
}
