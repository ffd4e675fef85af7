//! The one writer of a SQLite database. Concurrent transactions share a synced commit (group commit).
//!
//! A thread owns the connection and runs the transactions one after another, each under a savepoint of one outer
//! transaction, the batch. It commits the batch as soon as nobody else is waiting, or when the batch reaches a limit.
//!
//! A transaction learns its outcome only after the batch's commit. That holds for a refusal too, because the
//! refusal may rest on what an earlier member of the batch wrote. If the batch is lost, every member gets the error.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, Either, Executor, SqliteConnection};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::audit::Head;
use crate::error::{Result, StoreError};
use crate::sql::{Row, Sql, sql};
use crate::step::{Step, audit_head, insert_audit_entry, select_audit_head};

const MAX_BATCH_MEMBERS: usize = 128;
/// How long a transaction waits for its turn, and how long the writer waits for a transaction's next statement.
const DEADLINE: Duration = Duration::from_secs(30);
/// Each different text is prepared and cached, so long transactions are sent in parts.
const MAX_STATEMENTS_AT_ONCE: usize = 8;

/// SQLite has no queue for its write lock, so a writer under steady load would starve another process, such as the
/// CLI. It therefore pauses at intervals, for longer than the other process sleeps between its tries.
const PAUSE_EVERY: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_millis(3);
const RETRY_LOCK_AFTER: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Writer {
    queue: mpsc::Sender<Request>,
    closing: CancellationToken,
}

/// It takes its turn with its first statement. Dropping it rolls it back, and so does any error.
pub struct Transaction {
    writer: Writer,
    /// Where the writer waits for the next request. Absent before the first.
    next: Option<oneshot::Sender<Request>>,
}

pub enum Ending {
    Commit,
    /// Rolls back if the first of the steps changes no row, whatever became of the later ones.
    CommitIfChanged,
    RollBack,
}

#[derive(Default)]
pub struct Output {
    pub rows: Vec<Row>,
    /// How many rows each statement changed.
    changes: Vec<u64>,
}

impl Output {
    pub fn first_changed_nothing(&self) -> bool {
        self.changes.first() == Some(&0)
    }
}

type Reply = oneshot::Sender<Result<Output>>;

struct Request {
    steps: Vec<Step>,
    then: Then,
    reply: Reply,
    deadline: Instant,
}

enum Then {
    Continue(oneshot::Receiver<Request>),
    End(Ending),
}

impl Writer {
    /// A batch takes no more members once it has been open for `max_batch_time`.
    pub async fn open(options: SqliteConnectOptions, max_batch_time: Duration) -> Result<Self> {
        let mut connection = options.connect().await?;
        // `Batch::begin` waits for the lock itself. A savepoint's journal would otherwise spill into a file.
        connection.execute("PRAGMA busy_timeout = 0; PRAGMA temp_store = MEMORY").await?;
        let (queue, requests) = mpsc::channel(MAX_BATCH_MEMBERS);
        let closing = CancellationToken::new();
        let serving = serve(connection, requests, closing.clone(), max_batch_time);
        // On the callers' executor, each statement would wait behind their other work while the lock is held.
        std::thread::Builder::new().name("sqlite-writer".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_time().build() {
                Ok(runtime) => runtime.block_on(serving),
                Err(error) => tracing::error!(%error, "cannot start the database's writer"),
            }
        })?;
        Ok(Self { queue, closing })
    }

    pub fn begin(&self) -> Transaction {
        Transaction { writer: self.clone(), next: None }
    }

    /// Waits for the open batch. Transactions that are still queued fail.
    pub async fn close(&self) {
        self.closing.cancel();
        self.queue.closed().await;
    }
}

impl Transaction {
    pub async fn run(&mut self, steps: Vec<Step>) -> Result<Output> {
        let (sender, receiver) = oneshot::channel();
        let route = self.next.replace(sender);
        self.send(route, steps, Then::Continue(receiver)).await
    }

    /// Runs the last steps, and returns once the batch is on disk.
    pub async fn end(mut self, steps: Vec<Step>, ending: Ending) -> Result<Output> {
        let route = self.next.take();
        self.send(route, steps, Then::End(ending)).await
    }

    async fn send(
        &self,
        route: Option<oneshot::Sender<Request>>,
        steps: Vec<Step>,
        then: Then,
    ) -> Result<Output> {
        let (reply, answer) = oneshot::channel();
        let request = Request { steps, then, reply, deadline: Instant::now() + DEADLINE };
        match route {
            Some(next) => next.send(request).map_err(|_| StoreError::Silent)?,
            None => self.writer.queue.send(request).await.map_err(|_| sqlx::Error::PoolClosed)?,
        }
        answer.await.map_err(|_| sqlx::Error::PoolClosed)?
    }
}

async fn serve(
    mut connection: SqliteConnection,
    mut requests: mpsc::Receiver<Request>,
    closing: CancellationToken,
    max_batch_time: Duration,
) {
    let mut busy_since = Instant::now();
    loop {
        let idle_since = Instant::now();
        let Some(Some(first)) = closing.run_until_cancelled(requests.recv()).await else { break };
        if idle_since.elapsed() >= PAUSE {
            busy_since = Instant::now();
        }
        if Instant::now() >= first.deadline {
            let _ = first.reply.send(Err(sqlx::Error::PoolTimedOut.into()));
            continue;
        }
        let mut batch = Batch::new(&mut connection);
        let outcome = batch.run(first, &mut requests, max_batch_time).await;
        let is_contended = batch.replies.len() > 1 || !requests.is_empty();
        batch.finish(outcome).await;
        if is_contended && busy_since.elapsed() >= PAUSE_EVERY {
            std::thread::sleep(PAUSE);
            busy_since = Instant::now();
        }
    }
    if let Err(error) = connection.close().await {
        tracing::warn!(%error, "cannot close the database");
    }
}

struct Batch<'a> {
    connection: &'a mut SqliteConnection,
    /// What each member is told if the batch commits.
    replies: Vec<(Reply, Result<Output>)>,
    has_changes: bool,
    /// Whether the open savepoint is the current member's, and not still its predecessor's.
    has_savepoint: bool,
    /// The head of the audit chain, if it is known. No other process can move it while the batch is open.
    audit_head: Option<Head>,
}

impl<'a> Batch<'a> {
    fn new(connection: &'a mut SqliteConnection) -> Self {
        Self { connection, replies: Vec::new(), has_changes: false, has_savepoint: false, audit_head: None }
    }

    async fn run(
        &mut self,
        first: Request,
        waiting: &mut mpsc::Receiver<Request>,
        max_time: Duration,
    ) -> Result<()> {
        if let Err(error) = self.begin(first.deadline).await {
            self.replies.push((first.reply, Ok(Output::default())));
            return Err(error);
        }
        let began = Instant::now();
        self.run_member(first).await?;
        while self.replies.len() < MAX_BATCH_MEMBERS
            && began.elapsed() < max_time
            && let Ok(request) = waiting.try_recv()
        {
            self.run_member(request).await?;
        }
        self.command(if self.has_changes { "COMMIT" } else { "ROLLBACK" }).await
    }

    async fn finish(mut self, outcome: Result<()>) {
        let failure = outcome.err().map(Arc::new);
        if failure.is_some() {
            // This fails, harmlessly, if SQLite has rolled back already.
            let _ = self.command("ROLLBACK").await;
        }
        for (reply, own) in self.replies {
            let _ = reply.send(failure.clone().map_or(own, |error| Err(StoreError::Batch(error))));
        }
    }

    async fn begin(&mut self, deadline: Instant) -> Result<()> {
        // SQLITE_BUSY, SQLITE_BUSY_RECOVERY and SQLITE_BUSY_SNAPSHOT.
        let is_busy = |error: &StoreError| matches!(error.code().as_deref(), Some("5" | "261" | "517"));
        loop {
            match self.command("BEGIN IMMEDIATE; SAVEPOINT member").await {
                Err(error) if is_busy(&error) && Instant::now() < deadline => {
                    std::thread::sleep(RETRY_LOCK_AFTER)
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs one transaction to its end. An error means that the whole batch is lost.
    async fn run_member(&mut self, mut request: Request) -> Result<()> {
        if request.reply.is_closed() {
            return Ok(());
        }
        self.has_savepoint = false;
        loop {
            let mut output = Output::default();
            let outcome = self.run_steps(request.steps, &mut output).await;
            let is_unchanged =
                matches!(request.then, Then::End(Ending::CommitIfChanged)) && output.first_changed_nothing();
            match request.then {
                Then::Continue(next) if outcome.is_ok() => {
                    let _ = request.reply.send(Ok(output));
                    let Ok(Ok(next)) = timeout(DEADLINE, next).await else { return self.undo_member().await };
                    request = next;
                }
                Then::End(Ending::Commit | Ending::CommitIfChanged) if outcome.is_ok() && !is_unchanged => {
                    self.has_changes = true;
                    self.replies.push((request.reply, Ok(output)));
                    return Ok(());
                }
                _ => {
                    if let Err(lost) = self.undo_member().await {
                        self.replies.push((request.reply, Ok(output)));
                        return outcome.and(Err(lost));
                    }
                    let outcome = if is_unchanged { Ok(()) } else { outcome };
                    self.replies.push((request.reply, outcome.map(|()| output)));
                    return Ok(());
                }
            }
        }
    }

    /// Fails if SQLite has rolled the whole batch back, as it may when the disk is full or after an I/O error.
    async fn undo_member(&mut self) -> Result<()> {
        if !self.has_savepoint {
            return Err(sqlx::Error::BeginFailed.into());
        }
        self.audit_head = None;
        self.command("ROLLBACK TO member").await
    }

    async fn run_steps(&mut self, steps: Vec<Step>, output: &mut Output) -> Result<()> {
        let mut statements = Vec::new();
        for step in steps {
            statements.push(match step {
                Step::Run(statement) => statement,
                Step::Audit { node, event } => {
                    let head = self.take_audit_head(&node).await?;
                    let (insert, head) = insert_audit_entry(head, &node, event)?;
                    self.audit_head = Some(head);
                    insert
                }
            });
        }
        loop {
            let part = Vec::from_iter(statements.drain(..statements.len().min(MAX_STATEMENTS_AT_ONCE)));
            self.run_statements(part, output).await?;
            if statements.is_empty() {
                return Ok(());
            }
        }
    }

    async fn take_audit_head(&mut self, node: &str) -> Result<Head> {
        if let Some(head) = self.audit_head.take() {
            return Ok(head);
        }
        let mut found = Output::default();
        self.run_statements(vec![select_audit_head(node)], &mut found).await?;
        audit_head(&found.rows)
    }

    /// A round trip to sqlx's thread costs more than most statements, so the statements share one, and the first
    /// of a member also takes its savepoint. `output` keeps the results from before an error.
    async fn run_statements(&mut self, statements: Vec<Sql>, output: &mut Output) -> Result<()> {
        let savepoint = match self.has_savepoint {
            true if statements.is_empty() => return Ok(()),
            true => Vec::new(),
            false => vec![sql!("RELEASE member"), sql!("SAVEPOINT member")],
        };
        let mut until_savepoint = savepoint.len();
        let script = Sql::join(savepoint.into_iter().chain(statements));
        let mut results = self.connection.fetch_many(script.query());
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Left(_) if until_savepoint > 0 => {
                    until_savepoint -= 1;
                    self.has_savepoint = until_savepoint == 0;
                }
                Either::Left(done) => output.changes.push(done.rows_affected()),
                Either::Right(row) => output.rows.push(Row::Sqlite(row)),
            }
        }
        Ok(())
    }

    async fn command(&mut self, text: &'static str) -> Result<()> {
        Ok(sqlx::query(text).execute(&mut *self.connection).await.map(drop)?)
    }
}
