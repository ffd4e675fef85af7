use std::pin::pin;
use std::sync::Arc;

use embercell_policy::{Caller, queued_task};
use embercell_runtime::guest::Fault;
use embercell_store::audit::Event;
use embercell_types::record::{Channel, State, Task, TaskError};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::json;

use super::live::Live;
use super::results::{ENDINGS_AT_ONCE, Next, Results};
use crate::cluster::Blobs;
use crate::disk::Disk;
use crate::instance::Ending;
use crate::output_log::OutputLog;
use crate::receipt::Signer;
use crate::shutdown::Shutdown;
use crate::testing::TestHost;

struct Fixture {
    host: TestHost,
    results: Results,
}

impl Fixture {
    async fn new() -> Self {
        let host = TestHost::with(1, |_| ()).await;
        let results = Results {
            config: host.config.clone(),
            store: host.store.clone(),
            folders: host.folders.clone(),
            disk: Disk::open(host.folder.path()).await,
            shutdown: Shutdown::default(),
            metrics: Arc::default(),
            cluster: host.cluster.clone(),
            blobs: Blobs::new(host.store.clone(), host.folders.clone(), None),
            signer: Signer::open(&host.folder.path().join("receipts.key")).unwrap(),
            ending_turns: Default::default(),
        };
        Self { host, results }
    }

    async fn queued(&self, retries: u32) -> Live {
        let caller = self.host.user_of("a").await;
        let plan = self.host.plan(&caller, json!({"retries": retries}));
        let task = queued_task(&caller, &plan, "base".into());
        self.host
            .store
            .tasks()
            .insert(&task, &plan, None, Event::task_admitted(&caller, &task), None)
            .await
            .unwrap();
        Live::new(task, plan, None, &self.host.folders).unwrap()
    }

    /// Runs an attempt that writes some output and then ends as `ending`. Returns the task as it is then stored.
    async fn attempt(&self, live: &Live, ending: Ending) -> (Next, Task) {
        live.task.send_modify(|task| (task.state, task.stdout.size_bytes) = (State::Running, 3));
        self.log_of(&live.current()).write(0, "out".into()).await.unwrap();
        self.host.store.tasks().mark_running(&live.current()).await.unwrap();
        (self.results.conclude(live, ending).await, self.stored(live).await)
    }

    fn log_of(&self, task: &Task) -> OutputLog {
        self.host.folders.output_of(task.id, task.attempt, Channel::Stdout)
    }

    async fn stored(&self, live: &Live) -> Task {
        self.host.store.tasks().get(Caller::host().scope(), live.id()).await.unwrap().unwrap()
    }
}

fn lost() -> Ending {
    Fault::Lost("its VMM was killed".into()).into()
}

#[tokio::test]
async fn an_error_is_retried_from_nothing_until_the_retries_are_used_up() {
    let fixture = Fixture::new().await;
    let live = fixture.queued(2).await;
    for attempt in [2, 3] {
        let earlier_log = fixture.log_of(&live.current());
        let (next, task) = fixture.attempt(&live, lost()).await;
        assert_eq!(
            (next, task.state, task.attempt, task.stdout.size_bytes),
            (Next::Retry, State::Queued, attempt, 0)
        );
        assert!(!earlier_log.0.exists());
        assert!(fixture.host.store.tasks().receipt(task.id).await.unwrap().is_none());
    }
    let (next, task) = fixture.attempt(&live, lost()).await;
    assert_eq!(
        (next, task.state, task.attempt, task.stdout.truncated),
        (Next::Nothing, State::Error, 3, true)
    );
    let receipt = fixture.host.store.tasks().receipt(task.id).await.unwrap().unwrap();
    let statement = fixture.results.signer.public_key().open(&receipt).unwrap();
    assert_eq!(statement.predicate["task"]["error"], "sandbox_lost");
    assert_eq!(statement.subject[0].digest["sha256"], embercell_types::digest::of_bytes("out"));
}

#[tokio::test]
async fn only_a_failure_that_is_not_the_commands_own_is_retried() {
    let fixture = Fixture::new().await;
    let import =
        |is_temporary| Ending::ImportFailed { error: TaskError::new("import", "failed"), is_temporary };
    for (ending, expected) in [
        (Ending::TimedOut, State::TimedOut),
        (Ending::SandboxOutOfMemory, State::OutOfMemory),
        (Ending::FilesNotWritten("no space".into()), State::Failed),
        (import(false), State::Failed),
        (import(true), State::Queued),
        (Ending::Interrupted, State::Queued),
    ] {
        let (_, task) = fixture.attempt(&fixture.queued(1).await, ending).await;
        assert_eq!(task.state, expected);
    }
}

#[tokio::test]
async fn a_cancelled_task_is_not_retried_and_an_interrupted_queued_one_stays_as_it_is() {
    let fixture = Fixture::new().await;
    let live = fixture.queued(1).await;
    assert_eq!(fixture.results.conclude(&live, Ending::Interrupted).await, Next::Nothing);
    let task = fixture.stored(&live).await;
    assert_eq!((task.state, task.attempt), (State::Queued, 1));

    live.cancel.cancel();
    let (next, task) = fixture.attempt(&live, lost()).await;
    assert_eq!((next, task.state, task.error.is_none()), (Next::Nothing, State::Cancelled, true));
}

#[tokio::test]
async fn a_node_that_has_lost_its_lease_stores_no_result() {
    let fixture = Fixture::new().await;
    fixture.results.shutdown.lease_lost.cancel();
    let (next, task) = fixture.attempt(&fixture.queued(0).await, Ending::TimedOut).await;
    assert_eq!((next, task.state), (Next::Nothing, State::Running));
}

#[tokio::test]
async fn tasks_with_no_instance_end_a_few_at_a_time_until_the_daemon_stops() {
    let fixture = Fixture::new().await;
    let results = &fixture.results;
    let live = fixture.queued(0).await;
    let _turns = join_all((0..ENDINGS_AT_ONCE).map(|_| results.ending_turns.0.take("a"))).await;

    // This ending needs no commit, so only the turn can hold it up.
    let mut ending = pin!(results.conclude_in_turn(&live, Ending::Interrupted));
    assert_eq!((&mut ending).now_or_never(), None);
    results.shutdown.stopping.cancel();
    assert_eq!(ending.now_or_never(), Some(Next::Nothing));
}
