//! Runs statements on SQLite or on PostgreSQL.

use std::path::Path;
use std::time::Duration;

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Sqlite, SqlitePool};

use crate::Result;
use crate::postgres::{Connection, Server, TransactionKind};
use crate::sql::{Row, Sql};

#[derive(Clone)]
pub enum Database {
    Sqlite {
        /// One connection, so that writers queue here and not in SQLite's sleeping busy handler.
        writer: SqlitePool,
        readers: SqlitePool,
    },
    Postgres(Server),
}

/// Dropping it rolls it back.
pub enum Transaction {
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(Connection),
}

async fn rows_of(executor: impl sqlx::SqliteExecutor<'_>, statement: &Sql) -> Result<Vec<Row>> {
    Ok(statement.query().fetch_all(executor).await?.into_iter().map(Row::Sqlite).collect())
}

impl Database {
    pub async fn in_file(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            // A commit is on disk before it is acknowledged.
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30));
        let pool =
            |connections| SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
        let writer = pool(1).connect_with(options.clone()).await?;
        Ok(Self::Sqlite { writer, readers: pool(4).connect_lazy_with(options) })
    }

    pub async fn rows(&self, query: &Sql) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite { readers, .. } => rows_of(readers, query).await,
            Self::Postgres(server) => server.persist(|| server.once(query)).await,
        }
    }

    pub async fn all<T>(&self, query: &Sql, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.rows(query).await?.iter().map(read).collect()
    }

    pub async fn first<T>(&self, query: &Sql, read: impl Fn(&Row) -> Result<T>) -> Result<Option<T>> {
        self.rows(query).await?.first().map(read).transpose()
    }

    /// Of a query whose one column is called `amount`.
    pub async fn amount(&self, query: &Sql) -> Result<u64> {
        Ok(self.first(query, |row| row.amount("amount")).await?.unwrap_or(0))
    }

    /// For a change that does no harm if it is made twice.
    pub async fn write(&self, change: &Sql) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite { writer, .. } => rows_of(writer, change).await,
            Self::Postgres(_) => self.rows(change).await,
        }
    }

    pub async fn begin(&self) -> Result<Transaction> {
        match self {
            Self::Sqlite { writer, .. } => {
                Ok(Transaction::Sqlite(writer.begin_with("BEGIN IMMEDIATE").await?))
            }
            Self::Postgres(server) => begin_on(server, TransactionKind::Counted).await,
        }
    }

    /// For several queries that must see one moment.
    pub async fn snapshot(&self) -> Result<Transaction> {
        match self {
            Self::Sqlite { readers, .. } => Ok(Transaction::Sqlite(readers.begin().await?)),
            Self::Postgres(server) => begin_on(server, TransactionKind::Snapshot).await,
        }
    }

    /// Runs a transaction again if the database went away before its commit.
    pub async fn persist<T, Step: Future<Output = Result<T>>>(
        &self,
        mut step: impl FnMut() -> Step,
    ) -> Result<T> {
        match self {
            Self::Sqlite { .. } => step().await,
            Self::Postgres(server) => server.persist(step).await,
        }
    }

    pub async fn close(&self) {
        match self {
            Self::Sqlite { writer, readers } => {
                readers.close().await;
                writer.close().await;
            }
            Self::Postgres(server) => server.close().await,
        }
    }
}

pub async fn begin_on(server: &Server, kind: TransactionKind) -> Result<Transaction> {
    let begin = || async {
        let mut connection = server.connection().await?;
        connection.begin(kind).await.map(|()| connection)
    };
    server.persist(begin).await.map(Transaction::Postgres)
}

impl Transaction {
    pub async fn rows(&mut self, statement: &Sql) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite(transaction) => rows_of(&mut **transaction, statement).await,
            Self::Postgres(connection) => connection.rows(statement).await,
        }
    }

    /// Returns whether it changed any row.
    pub async fn run(&mut self, change: &Sql) -> Result<bool> {
        Ok(match self {
            Self::Sqlite(transaction) => change.query().execute(&mut **transaction).await?.rows_affected(),
            Self::Postgres(connection) => connection.run(change).await?,
        } > 0)
    }

    pub async fn migrate(&mut self, script: &'static str) -> Result<()> {
        match self {
            Self::Sqlite(transaction) => {
                Ok(sqlx::raw_sql(script).execute(&mut **transaction).await.map(drop)?)
            }
            Self::Postgres(connection) => connection.migrate(script).await,
        }
    }

    /// Until its end, others who name the same `key` wait. SQLite has one writer anyway.
    pub async fn exclude(&mut self, key: &str) -> Result<()> {
        match self {
            Self::Sqlite(_) => Ok(()),
            Self::Postgres(connection) => {
                let lock =
                    Sql::new("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", vec![key.into()]);
                connection.run(&lock).await.map(drop)
            }
        }
    }

    pub async fn commit(self) -> Result<()> {
        match self {
            Self::Sqlite(transaction) => Ok(transaction.commit().await?),
            Self::Postgres(connection) => connection.commit().await,
        }
    }

    /// For a refusal that is no rarity: unlike a drop, it keeps the connection.
    pub async fn roll_back(self) {
        if let Self::Postgres(mut connection) = self
            && connection.command("ROLLBACK").await.is_ok()
        {
            connection.release();
        }
    }
}
