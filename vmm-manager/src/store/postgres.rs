//! Connections to PostgreSQL. Each wait has a deadline, and an outage is waited out.

use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{AssertSqlSafe, ConnectOptions, PgPool, Postgres};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::sql::{Row, Sql};
use super::{Result, StoreError};

const CONNECTING: Duration = Duration::from_secs(5);
const ANSWERING: Duration = Duration::from_secs(20);
/// Nothing signals that a database is back.
const TRY_AGAIN_AFTER: Duration = Duration::from_millis(200);

const SESSION: [(&str, &str); 6] = [
    // A node that is cut off must not keep its locks.
    ("idle_in_transaction_session_timeout", "5s"),
    // A plan that was made for an empty queue is kept when the queue is long.
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_sort", "off"),
    ("jit", "off"),
    ("client_min_messages", "warning"),
];

#[derive(Clone)]
pub struct Server {
    pub pool: PgPool,
    patience: Duration,
    /// From then on, nothing waits for the database.
    pub given_up: CancellationToken,
}

/// Unless it is released, it is closed, which also rolls its transaction back.
pub struct Connection {
    inner: PoolConnection<Postgres>,
    is_released: bool,
    given_up: CancellationToken,
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_released {
            self.inner.close_on_drop();
        }
    }
}

fn pool_of(options: PgConnectOptions, connections: u32) -> PgPool {
    let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(CONNECTING);
    pool.test_before_acquire(false).connect_lazy_with(options)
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
    /// It connects once, so that the error has the cause.
    pub async fn open(url: &str, connections: u32, patience: Duration) -> Result<Self> {
        let options: PgConnectOptions = url.parse()?;
        let options = options.application_name("embercell").options(SESSION).disable_statement_logging();
        let given_up = CancellationToken::new();
        let first = within(CONNECTING, &given_up, options.connect()).await?;
        let _ = within(CONNECTING, &given_up, sqlx::Connection::close(first)).await;
        Ok(Self { pool: pool_of(options, connections), patience, given_up })
    }

    /// With one connection of its own, which no other work can hold up.
    pub fn apart(&self) -> Self {
        Self { pool: pool_of((*self.pool.connect_options()).clone(), 1), ..self.clone() }
    }

    pub async fn connection(&self) -> Result<Connection> {
        let inner = within(2 * CONNECTING, &self.given_up, self.pool.acquire()).await?;
        Ok(Connection { inner, is_released: false, given_up: self.given_up.clone() })
    }

    /// One try, in a transaction of its own.
    pub async fn once(&self, statement: &Sql) -> Result<Vec<Row>> {
        let mut connection = self.connection().await?;
        let rows = connection.rows(statement).await?;
        connection.release();
        Ok(rows)
    }

    /// `step` must do no harm if it has gone through already.
    pub async fn persist<T, Step: Future<Output = Result<T>>>(
        &self,
        mut step: impl FnMut() -> Step,
    ) -> Result<T> {
        let deadline = Instant::now() + self.patience;
        loop {
            match step().await {
                Err(error)
                    if error.may_pass() && Instant::now() < deadline && !self.given_up.is_cancelled() =>
                {
                    tracing::debug!(%error, "trying the database again");
                    tokio::time::sleep(TRY_AGAIN_AFTER).await;
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn close(&self) {
        let _ = timeout(Duration::from_secs(1), self.pool.close()).await;
    }
}

impl Connection {
    pub fn release(mut self) {
        self.is_released = true;
    }

    pub async fn rows(&mut self, statement: &Sql) -> Result<Vec<Row>> {
        let rows = within(ANSWERING, &self.given_up, statement.query().fetch_all(&mut *self.inner)).await?;
        Ok(rows.into_iter().map(Row::Postgres).collect())
    }

    pub async fn run(&mut self, statement: &Sql) -> Result<u64> {
        let running = statement.query().execute(&mut *self.inner);
        Ok(within(ANSWERING, &self.given_up, running).await?.rows_affected())
    }

    pub async fn command(&mut self, text: &'static str) -> Result<()> {
        within(ANSWERING, &self.given_up, sqlx::raw_sql(text).execute(&mut *self.inner)).await.map(drop)
    }

    /// It may have a large table to index.
    pub async fn migrate(&mut self, script: &'static str) -> Result<()> {
        // Text sorts by its bytes, as in SQLite, whatever the database's locale is.
        let script = AssertSqlSafe(script.replace(" TEXT", " TEXT COLLATE \"C\""));
        let running = sqlx::raw_sql(script).execute(&mut *self.inner);
        within(Duration::from_secs(3600), &self.given_up, running).await.map(drop)
    }
}
