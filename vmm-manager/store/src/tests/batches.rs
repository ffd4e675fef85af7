//! What the SQLite writer guarantees to the transactions that share a commit.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};

use super::*;
use crate::audit::Chain;
use crate::step::Step;
use crate::writer::{Ending, Output, Transaction, Writer};

/// A store's database, with a writer whose batches have no time limit.
struct Fixture {
    _folder: TempDir,
    writer: Writer,
    readers: SqlitePool,
}

type Member = BoxFuture<'static, Result<Output>>;

fn run(text: &'static str) -> Step {
    Step::Run(sql!(text))
}

fn insert(number: u32) -> Step {
    Step::Run(sql!("INSERT INTO numbers (number) VALUES ($1) ON CONFLICT DO NOTHING", number))
}

fn audit() -> Step {
    Step::Audit { node: "n".into(), event: event() }
}

/// Polls it once, which sends its request to the writer.
fn start(step: impl Future<Output = Result<Output>> + Send + 'static) -> Member {
    let mut step = step.boxed();
    match (&mut step).now_or_never() {
        Some(outcome) => std::future::ready(outcome).boxed(),
        None => step,
    }
}

impl Fixture {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path()).await.unwrap().close().await;
        let options = SqliteConnectOptions::new()
            .filename(folder.path().join(FILE))
            .journal_mode(SqliteJournalMode::Wal);
        let writer = Writer::open(options.clone(), LONG).await.unwrap();
        let create = run("CREATE TABLE numbers (number BIGINT PRIMARY KEY, \
             parent BIGINT REFERENCES numbers DEFERRABLE INITIALLY DEFERRED)");
        writer.begin().end(vec![create], Ending::Commit).await.unwrap();
        Self { _folder: folder, writer, readers: SqlitePool::connect_lazy_with(options) }
    }

    /// Opens a batch with a transaction that inserts 1. What is queued before that one ends joins the batch.
    async fn open_batch(&self) -> Transaction {
        let mut first = self.writer.begin();
        first.run(vec![insert(1), audit()]).await.unwrap();
        first
    }

    fn queue(&self, steps: Vec<Step>, ending: Ending) -> Member {
        start(self.writer.begin().end(steps, ending))
    }

    async fn committed(&self) -> Vec<i64> {
        sqlx::query_scalar("SELECT number FROM numbers ORDER BY number")
            .fetch_all(&self.readers)
            .await
            .unwrap()
    }

    /// Checks the chain as well.
    async fn audit_entries(&self) -> usize {
        let query = sqlx::query_scalar("SELECT entry FROM audit ORDER BY number");
        let entries: Vec<String> = query.fetch_all(&self.readers).await.unwrap();
        let mut chain = Chain::default();
        entries.iter().for_each(|entry| chain.extend(&serde_json::from_str(entry).unwrap()).unwrap());
        chain.finish().unwrap();
        entries.len()
    }
}

#[tokio::test]
async fn no_member_is_answered_before_the_shared_commit() {
    let fixture = Fixture::new().await;
    let first = fixture.open_batch().await;
    let mut duplicate = fixture.queue(vec![insert(1)], Ending::CommitIfChanged);
    let mut last = fixture.writer.begin();
    let mut running = Box::pin(last.run(vec![insert(2)]));
    assert!((&mut running).now_or_never().is_none());
    let mut first = start(first.end(Vec::new(), Ending::Commit));
    running.await.unwrap();

    assert!((&mut first).now_or_never().is_none() && (&mut duplicate).now_or_never().is_none());
    assert!(fixture.committed().await.is_empty());
    last.end(Vec::new(), Ending::Commit).await.unwrap();
    assert!(first.await.is_ok() && duplicate.await.unwrap().first_changed_nothing());
    assert_eq!(fixture.committed().await, [1, 2]);
}

#[tokio::test]
async fn a_member_that_fails_or_is_dropped_takes_only_its_own_changes_with_it() {
    let fixture = Fixture::new().await;
    let first = fixture.open_batch().await;
    let mut members = vec![
        fixture.queue(vec![insert(2), audit()], Ending::RollBack),
        fixture
            .queue(vec![insert(3), audit(), run("INSERT INTO numbers (number) VALUES (1)")], Ending::Commit),
        fixture.queue(vec![insert(1), insert(4), audit(), run("no such statement")], Ending::CommitIfChanged),
        fixture.queue(vec![insert(5), audit()], Ending::CommitIfChanged),
    ];
    drop(fixture.queue(vec![insert(6), audit()], Ending::Commit));
    let mut dropped = fixture.writer.begin();
    let mut running = Box::pin(dropped.run(vec![insert(7), audit()]));
    assert!((&mut running).now_or_never().is_none());
    members.push(fixture.queue((8..20).map(insert).chain([audit()]).collect(), Ending::Commit));
    members.push(start(first.end(Vec::new(), Ending::Commit)));
    running.await.unwrap();
    drop(dropped);

    let outcomes = Vec::from_iter(join_all(members).await.iter().map(Result::is_ok));
    assert_eq!(outcomes, [true, false, true, true, true, true]);
    assert_eq!(fixture.committed().await, Vec::from_iter([1, 5].into_iter().chain(8..20)));
    assert_eq!(fixture.audit_entries().await, 3);
}

/// Returns the errors of a member before `culprit`, of a refusal that rests on that member, and of `culprit`.
async fn lose_a_batch(fixture: &Fixture, culprit: Step) -> Vec<StoreError> {
    let first = fixture.open_batch().await;
    let duplicate = fixture.queue(vec![insert(1)], Ending::CommitIfChanged);
    let culprit = fixture.queue(vec![culprit], Ending::Commit);
    let outcomes = join_all([start(first.end(Vec::new(), Ending::Commit)), duplicate, culprit]).await;

    fixture.queue(vec![insert(9), audit()], Ending::Commit).await.unwrap();
    assert_eq!(fixture.committed().await, [9]);
    assert_eq!(fixture.audit_entries().await, 1);
    outcomes.into_iter().map(|outcome| outcome.err().unwrap()).collect()
}

#[tokio::test]
async fn every_member_learns_that_the_commit_failed() {
    let orphan = run("INSERT INTO numbers (number, parent) VALUES (2, 404)");
    let errors = lose_a_batch(&Fixture::new().await, orphan).await;
    assert!(errors.iter().all(|error| error.to_string().contains("FOREIGN KEY")), "{errors:?}");
}

#[tokio::test]
async fn every_member_learns_that_a_full_disk_rolled_the_batch_back() {
    let fixture = Fixture::new().await;
    fixture.queue(vec![run("PRAGMA max_page_count = 500")], Ending::Commit).await.unwrap();
    let large = run("INSERT OR FAIL INTO audit VALUES ('m', 1, 0, NULL, '', '', zeroblob(9000000))");
    let errors = lose_a_batch(&fixture, large).await;
    assert!(errors.iter().all(StoreError::is_disk_full), "{errors:?}");
}

#[tokio::test]
async fn a_second_writer_gets_the_lock_under_steady_load() {
    let folder = tempfile::tempdir().unwrap();
    let daemon = Store::open(folder.path()).await.unwrap();
    let load = join_all((0..200).map(|_| async {
        loop {
            daemon.audit().add(event()).await.unwrap();
        }
    }));
    let command_line = async {
        let store = Store::open(folder.path()).await.unwrap();
        for name in ["a", "b", "c"] {
            add_tenant(&store, name).await;
        }
    };
    tokio::select! {
        _ = load => {}
        () = command_line => {}
    }
    assert_eq!(daemon.tenants().list(None, None, 9).await.unwrap().len(), 3);
}
