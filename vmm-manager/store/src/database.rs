//! Runs statements on SQLite or on PostgreSQL.

use std::path::Path;
use std::time::Duration;

use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::error::Result;
use crate::postgres::{Connection, Server, TransactionKind};
use crate::sql::{Row, Sql};
use crate::step::{Step, audit_head, insert_audit_entry, select_audit_head};
use crate::writer::{self, Ending, Writer};

/// Bounds how long the first member of a batch waits for the later ones.
const MAX_BATCH_TIME: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub enum Database {
    Sqlite { writer: Writer, readers: SqlitePool },
    Postgres(Server),
}

/// Dropping it rolls it back. Code that returns a result from what it read must call `roll_back` instead.
pub enum Transaction {
    Sqlite(writer::Transaction),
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
        let writer = Writer::open(options.clone(), MAX_BATCH_TIME).await?;
        let readers = SqlitePoolOptions::new().max_connections(4).test_before_acquire(false);
        Ok(Self::Sqlite { writer, readers: readers.connect_lazy_with(options) })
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

    /// Returns the `amount` column of the query's first row, or zero.
    pub async fn amount(&self, query: &Sql) -> Result<u64> {
        Ok(self.first(query, |row| row.amount("amount")).await?.unwrap_or(0))
    }

    /// Commits one statement. It may be retried, so running it twice must do no harm.
    pub async fn write(&self, change: &Sql) -> Result<Vec<Row>> {
        match self {
            Self::Sqlite { writer, .. } => {
                Ok(writer.begin().end(vec![Step::Run(change.clone())], Ending::Commit).await?.rows)
            }
            Self::Postgres(_) => self.rows(change).await,
        }
    }

    pub async fn begin(&self) -> Result<Transaction> {
        match self {
            Self::Sqlite { writer, .. } => Ok(Transaction::Sqlite(writer.begin())),
            Self::Postgres(server) => begin_on(server, TransactionKind::Counted).await,
        }
    }

    /// Returns the rows of all the queries, which see the database at one moment.
    pub async fn rows_in_snapshot(&self, queries: &[Sql]) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        match self {
            Self::Sqlite { readers, .. } => {
                let mut snapshot = readers.begin().await?;
                for query in queries {
                    rows.extend(rows_of(&mut *snapshot, query).await?);
                }
                snapshot.commit().await?;
            }
            Self::Postgres(server) => {
                let mut snapshot = begin_on(server, TransactionKind::Snapshot).await?;
                for query in queries {
                    rows.extend(snapshot.rows(query).await?);
                }
                snapshot.commit().await?;
            }
        }
        Ok(rows)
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
            Self::Sqlite(transaction) => Ok(transaction.run(vec![Step::Run(statement.clone())]).await?.rows),
            Self::Postgres(connection) => connection.rows(statement).await,
        }
    }

    /// Returns whether it changed any row.
    pub async fn run(&mut self, change: &Sql) -> Result<bool> {
        Ok(match self {
            Self::Sqlite(transaction) => {
                !transaction.run(vec![Step::Run(change.clone())]).await?.first_changed_nothing()
            }
            Self::Postgres(connection) => connection.run(change).await? > 0,
        })
    }

    pub async fn run_steps(&mut self, steps: Vec<Step>) -> Result<()> {
        if let Self::Sqlite(transaction) = self {
            return transaction.run(steps).await.map(drop);
        }
        for step in steps {
            let statement = match step {
                Step::Run(statement) => statement,
                Step::Audit { node, event } => {
                    self.lock(&node).await?;
                    let head = audit_head(&self.rows(&select_audit_head(&node)).await?)?;
                    insert_audit_entry(head, &node, event)?.0
                }
            };
            self.run(&statement).await?;
        }
        Ok(())
    }

    pub async fn migrate(&mut self, script: &'static str) -> Result<()> {
        match self {
            Self::Sqlite(_) => self.run(&Sql::new(script, Vec::new())).await.map(drop),
            Self::Postgres(connection) => connection.migrate(script).await,
        }
    }

    /// Makes other transactions that lock `key` wait until this one ends. SQLite runs one at a time anyway.
    pub async fn lock(&mut self, key: &str) -> Result<()> {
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
            Self::Sqlite(transaction) => transaction.end(Vec::new(), Ending::Commit).await.map(drop),
            Self::Postgres(connection) => connection.commit().await,
        }
    }

    /// Runs `steps`, and commits.
    pub async fn commit_with(mut self, steps: Vec<Step>) -> Result<()> {
        if let Self::Sqlite(transaction) = self {
            return transaction.end(steps, Ending::Commit).await.map(drop);
        }
        self.run_steps(steps).await?;
        self.commit().await
    }

    /// Runs `change` and then `steps`, and commits. Returns false, and rolls back, if `change` changes no row.
    pub async fn commit_if_changed(mut self, change: Sql, mut steps: Vec<Step>) -> Result<bool> {
        if let Self::Sqlite(transaction) = self {
            steps.insert(0, Step::Run(change));
            return Ok(!transaction.end(steps, Ending::CommitIfChanged).await?.first_changed_nothing());
        }
        match self.run(&change).await? {
            true => self.commit_with(steps).await.map(|()| true),
            false => self.roll_back(false).await,
        }
    }

    /// Returns `refusal` once all that the transaction has read is committed.
    pub async fn roll_back<T>(self, refusal: T) -> Result<T> {
        match self {
            Self::Sqlite(transaction) => drop(transaction.end(Vec::new(), Ending::RollBack).await?),
            Self::Postgres(mut connection) => {
                if connection.command("ROLLBACK").await.is_ok() {
                    connection.release();
                }
            }
        }
        Ok(refusal)
    }
}
