//! Connections to PostgreSQL. Each wait has a deadline, and an outage is waited out.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use embercell_policy::config::DatabaseUrl;
use embercell_sys::threads::lock;
use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{AssertSqlSafe, PgConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::error::{Result, StoreError};
use crate::postgres_session::{connect, connect_options};
use crate::sql::{Row, Sql};

const CONNECTING: Duration = Duration::from_secs(5);
const ANSWERING: Duration = Duration::from_secs(20);
/// A firewall may have forgotten a connection that has been idle for longer.
const MAX_IDLE: Duration = Duration::from_secs(120);
/// Nothing signals that a database is back.
const TRY_AGAIN_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Server {
    pool: Arc<Pool>,
    patience: Duration,
    /// Once this is cancelled, nothing waits for the database.
    pub given_up: CancellationToken,
}

/// sqlx's pool pings each connection that comes back, which would double the round trips of the queue.
struct Pool {
    options: PgConnectOptions,
    permits: Arc<Semaphore>,
    /// The most recently released connection is last.
    idle: Mutex<Vec<IdleConnection>>,
}

struct IdleConnection {
    inner: PgConnection,
    id: Uuid,
    since: Instant,
}

/// Dropping a connection without `release` closes it, which also rolls its transaction back.
pub struct Connection {
    inner: Box<PgConnection>,
    server: Server,
    /// Its key in `commit_counts`.
    id: Uuid,
    /// The connection's count if the open transaction commits. `None` if that transaction is not counted.
    commits: Option<u64>,
    _permit: OwnedSemaphorePermit,
}

#[derive(Clone, Copy)]
pub enum TransactionKind {
    /// It only reads, and sees one moment.
    Snapshot,
    /// If the reply to its commit is lost, the outcome is looked up.
    Counted,
    /// It cannot be counted, because it may be the one that makes the table of counts.
    Migration,
}

impl Pool {
    fn new(options: PgConnectOptions, connections: u32) -> Arc<Self> {
        Arc::new(Self {
            options,
            permits: Semaphore::new(connections as usize).into(),
            idle: Mutex::default(),
        })
    }

    fn put_idle(&self, inner: PgConnection, id: Uuid) {
        lock(&self.idle).push(IdleConnection { inner, id, since: Instant::now() });
    }

    fn take_idle(&self) -> Option<IdleConnection> {
        let mut idle = lock(&self.idle);
        idle.retain(|connection| connection.since.elapsed() < MAX_IDLE);
        idle.pop()
    }
}

/// Adds to a connection's count, and returns it. The row stays locked until the transaction ends.
///
/// It is plain text, so that it can go out with `BEGIN` in one round trip.
fn add_commits(connection: Uuid, more: u8) -> String {
    format!(
        "INSERT INTO commit_counts VALUES ('{connection}', {more}, now_ms()) ON CONFLICT (connection) DO UPDATE \
         SET commits = commit_counts.commits + excluded.commits, used_at = excluded.used_at RETURNING commits"
    )
}

pub fn within<T>(
    deadline: Duration,
    given_up: &CancellationToken,
    step: impl Future<Output = sqlx::Result<T>>,
) -> impl Future<Output = Result<T>> {
    // sqlx's futures are large, and every caller's would hold several copies.
    let step = Box::pin(step);
    async move {
        let outcome = given_up.run_until_cancelled(timeout(deadline, step)).await.and_then(Result::ok);
        Ok(outcome.ok_or(StoreError::Silent)??)
    }
}

impl Server {
    /// Connects once without retrying, so that the error names the cause.
    pub async fn open(url: &DatabaseUrl, connections: u32, patience: Duration) -> Result<Self> {
        let options = connect_options(url)?;
        let given_up = CancellationToken::new();
        let first = within(CONNECTING, &given_up, connect(&options)).await?;
        let pool = Pool::new(options, connections);
        pool.put_idle(first, Uuid::now_v7());
        Ok(Self { pool, patience, given_up })
    }

    /// Returns a handle with one connection of its own, which no other work can hold up.
    pub fn with_own_connection(&self) -> Self {
        Self { pool: Pool::new(self.pool.options.clone(), 1), ..self.clone() }
    }

    pub async fn listener(&self) -> sqlx::Result<PgListener> {
        let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(CONNECTING);
        PgListener::connect_with(&pool.connect_lazy_with(self.pool.options.clone())).await
    }

    pub async fn connection(&self) -> Result<Connection> {
        let acquire = async {
            let permit =
                Arc::clone(&self.pool.permits).acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?;
            let (inner, id) = match self.pool.take_idle() {
                Some(idle) => (idle.inner, idle.id),
                None => (connect(&self.pool.options).await?, Uuid::now_v7()),
            };
            Ok(Connection { inner: inner.into(), server: self.clone(), id, commits: None, _permit: permit })
        };
        within(CONNECTING, &self.given_up, acquire).await
    }

    /// Runs a statement in a transaction of its own, without retrying.
    pub async fn once(&self, statement: &Sql) -> Result<Vec<Row>> {
        let mut connection = self.connection().await?;
        let rows = connection.rows(statement).await?;
        connection.release();
        Ok(rows)
    }

    /// Retries `step` through an outage. It must do no harm if an earlier try went through.
    pub async fn persist<T, Step: Future<Output = Result<T>>>(
        &self,
        mut step: impl FnMut() -> Step,
    ) -> Result<T> {
        let deadline = Instant::now() + self.patience;
        loop {
            match step().await {
                Err(error)
                    if error.is_transient() && Instant::now() < deadline && !self.given_up.is_cancelled() =>
                {
                    tracing::debug!(%error, "trying the database again");
                    tokio::time::sleep(TRY_AGAIN_AFTER).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Returns a connection's count. It waits for that connection's open transaction to end or time out.
    async fn commits_of(&self, id: Uuid) -> Result<u64> {
        let ask = || async {
            let mut connection = self.connection().await?;
            let commits = connection.count(add_commits(id, 0)).await?;
            connection.release();
            Ok(commits)
        };
        self.persist(ask).await
    }

    pub async fn close(&self) {
        self.pool.permits.close();
        while let Some(idle) = self.pool.take_idle() {
            let _ = timeout(Duration::from_millis(100), sqlx::Connection::close(idle.inner)).await;
        }
    }
}

impl Connection {
    pub fn release(self) {
        self.server.pool.put_idle(*self.inner, self.id);
    }

    pub async fn rows(&mut self, statement: &Sql) -> Result<Vec<Row>> {
        let rows =
            within(ANSWERING, &self.server.given_up, statement.query().fetch_all(&mut *self.inner)).await?;
        Ok(rows.into_iter().map(Row::Postgres).collect())
    }

    pub async fn run(&mut self, statement: &Sql) -> Result<u64> {
        let running = statement.query().execute(&mut *self.inner);
        Ok(within(ANSWERING, &self.server.given_up, running).await?.rows_affected())
    }

    /// Runs statements that end in [`add_commits`].
    async fn count(&mut self, text: String) -> Result<u64> {
        let running = sqlx::raw_sql(AssertSqlSafe(text)).fetch_all(&mut *self.inner);
        let row = within(ANSWERING, &self.server.given_up, running).await?.pop();
        Row::Postgres(row.ok_or(sqlx::Error::RowNotFound)?).amount("commits")
    }

    pub async fn begin(&mut self, kind: TransactionKind) -> Result<()> {
        const TO_WRITE: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
        match kind {
            TransactionKind::Snapshot => {
                self.command("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await
            }
            TransactionKind::Migration => self.command(TO_WRITE).await,
            TransactionKind::Counted => {
                self.commits = Some(self.count(format!("{TO_WRITE}; {}", add_commits(self.id, 1))).await?);
                Ok(())
            }
        }
    }

    /// After any error but [`StoreError::Uncertain`], a counted transaction has not committed.
    pub async fn commit(mut self) -> Result<()> {
        let Err(error) = self.command("COMMIT").await else {
            self.release();
            return Ok(());
        };
        let server = self.server.clone();
        let id = self.id;
        let commits = self.commits;
        drop(self);
        let Some(commits) = commits else { return Err(error) };
        match server.commits_of(id).await {
            Ok(found) if found == commits => Ok(()),
            Ok(_) => Err(error),
            Err(_) => Err(StoreError::Uncertain(error.into())),
        }
    }

    pub async fn command(&mut self, text: &'static str) -> Result<()> {
        within(ANSWERING, &self.server.given_up, sqlx::raw_sql(text).execute(&mut *self.inner))
            .await
            .map(drop)
    }

    /// The deadline is long, because a script may index a large table.
    pub async fn migrate(&mut self, script: &'static str) -> Result<()> {
        // Text sorts by its bytes, as in SQLite, whatever the database's locale is.
        let script = AssertSqlSafe(script.replace(" TEXT", " TEXT COLLATE \"C\""));
        let running = sqlx::raw_sql(script).execute(&mut *self.inner);
        within(Duration::from_secs(3600), &self.server.given_up, running).await.map(drop)
    }
}
