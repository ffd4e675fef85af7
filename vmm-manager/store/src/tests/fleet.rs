use std::collections::BTreeSet;

use embercell_policy::fairness::Claim;
use embercell_types::node::Report;

use super::*;

async fn enqueue(store: &Store, tenant: &str, quotas: Quotas) -> (Task, Placement) {
    let (task, plan) = task_of(tenant, json!({}));
    let placed =
        store.tasks().insert(&task, &plan, None, event(), Some(arrival(false, quotas))).await.unwrap();
    (task, placed)
}

async fn claim(store: &Store, quotas: Quotas) -> Option<Task> {
    let line = store.queue().heads().await.unwrap().pop()?.line;
    let claim = Claim { line: &line, allowed: Resources::allowed_by(&quotas), is_warm: false, most: 1 };
    store.queue().claim(claim).await.unwrap().pop().map(|row| row.task)
}

#[tokio::test]
async fn nodes_that_claim_at_once_get_each_task_once_and_stay_within_a_quota() {
    let (mut postgres, mut nodes) = (Postgres::start(), Vec::new());
    for name in ["a", "b", "c", "d", "e", "f"] {
        nodes.push(postgres.node(name, LONG).await.0);
    }
    add_tenant(&nodes[0], "acme").await;
    let quotas = Quotas { running_tasks: Some(25), queued_tasks: Some(40), ..Quotas::default() };
    let placed = futures_util::future::join_all(
        nodes.iter().cycle().take(45).map(|node| enqueue(node, "acme", quotas)),
    )
    .await;
    assert_eq!(placed.iter().filter(|(_, placed)| *placed == Placement::OverQuota(40)).count(), 5);

    let claim_all = async |node| {
        let mut claimed = Vec::new();
        while let Some(task) = claim(node, quotas).await {
            claimed.push((node, task));
        }
        claimed
    };
    let claimed = futures_util::future::join_all(nodes.iter().map(claim_all)).await.concat();
    assert_eq!([claimed.len(), BTreeSet::from_iter(claimed.iter().map(|(_, task)| task.id)).len()], [25; 2]);
    assert_eq!(nodes[0].placements().usage_of(None).await.unwrap()[..2], [15, 25]);

    // A node with room must not let a newcomer overtake those that wait.
    let (node, task) = &claimed[0];
    assert!(finish(node, task).await);
    let (task, plan) = task_of("acme", json!({}));
    assert_eq!(
        node.tasks().insert(&task, &plan, None, event(), Some(arrival(true, quotas))).await.unwrap(),
        Placement::Queued
    );
    let oldest = node.queue().heads().await.unwrap()[0].task;
    assert_eq!(claim(node, quotas).await.unwrap().id, oldest);
}

#[tokio::test]
async fn a_node_without_its_lease_can_write_nothing() {
    let mut postgres = Postgres::start();
    let ((lost, lease), (survivor, _)) =
        (postgres.node("lost", Duration::ZERO).await, postgres.node("survivor", LONG).await);
    add_tenant(&survivor, "acme").await;
    let (mut running, waiting) =
        (add_task(&lost, "acme", json!({})).await, add_task(&lost, "acme", json!({})).await);
    running.state = State::Running;
    assert!(
        lost.tasks().mark_running(&running).await.unwrap()
            && !survivor.losses().take_from_lost_node(running.id).await.unwrap()
    );
    assert!(!finish(&survivor, &running).await);

    assert_eq!(survivor.losses().mark_lapsed().await.unwrap(), ["lost"]);
    assert!(matches!(lease.renew(&Report::default(), &[]).await, Err(StoreError::Fenced)));
    assert!(!finish(&lost, &running).await && !lost.tasks().mark_running(&waiting).await.unwrap());
    for id in survivor.losses().placements_on_lost_nodes(9).await.unwrap() {
        assert!(survivor.losses().take_from_lost_node(id).await.unwrap());
    }
    assert!(
        matches!(&survivor.tasks().unfinished().await.unwrap()[..], [row] if row.task.id == running.id && row.is_orphaned)
    );
    assert!(claim(&lost, Quotas::default()).await.is_none());

    // Its next start has the task, and the process before it still has no say.
    let (again, _) = postgres.node("lost", LONG).await;
    assert_eq!(claim(&again, Quotas::default()).await.unwrap().id, waiting.id);
    assert_eq!(
        [finish(&again, &running).await, finish(&lost, &waiting).await, finish(&again, &waiting).await],
        [false, false, true]
    );
    assert!(matches!(
        lost.leases().join(&peer("copy"), "another boot", LONG).await,
        Err(StoreError::Misplaced(_))
    ));
}

#[tokio::test]
async fn a_warm_node_is_first_and_one_node_takes_each_chore() {
    let mut postgres = Postgres::start();
    let ((cold, _), (warm, lease)) = (postgres.node("cold", LONG).await, postgres.node("warm", LONG).await);
    add_tenant(&cold, "acme").await;
    let (task, plan) = task_of("acme", json!({}));
    lease.renew(&Report::default(), &[plan.profile.shape().key()]).await.unwrap();
    let (mut notices, with_room) = (
        cold.notices().listen().await.unwrap(),
        Arrival { is_warm: false, ..arrival(true, Quotas::default()) },
    );
    assert_eq!(
        cold.tasks().insert(&task, &plan, None, event(), Some(with_room)).await.unwrap(),
        Placement::Queued
    );
    assert!(matches!(notices.next().await, Some(Notice::Work)));

    cold.context.database.write(&sql!("UPDATE places SET cold_after = cold_after + 3600000")).await.unwrap();
    assert!(claim(&cold, Quotas::default()).await.is_none());
    let (line, allowed) = (&warm.queue().heads().await.unwrap()[0].line, with_room.allowed);
    assert!(
        warm.queue().claim(Claim { line, allowed, is_warm: true, most: 1 }).await.unwrap().pop().is_some()
    );
    assert!(matches!(notices.next().await, Some(Notice::Claimed(id)) if id == task.id));

    assert!(
        cold.settings().claim_periodic_job("sweep", LONG).await.unwrap()
            && !warm.settings().claim_periodic_job("sweep", LONG).await.unwrap()
    );
}

#[tokio::test]
async fn starts_that_fail_extend_a_lease_only_once() {
    let mut postgres = Postgres::start();
    let (survivor, _) = postgres.node("survivor", LONG).await;
    postgres.node("failing", Duration::ZERO).await;
    let (_, second) = postgres.node("failing", LONG).await;
    second.renew(&Report::default(), &[]).await.unwrap();
    assert_eq!(survivor.losses().mark_lapsed().await.unwrap(), ["failing"]);
    assert!(matches!(second.finish_start().await, Err(StoreError::Fenced)));

    postgres.node("failing", Duration::ZERO).await;
    postgres.node("failing", LONG).await.1.finish_start().await.unwrap();
    assert!(survivor.losses().mark_lapsed().await.unwrap().is_empty());
}

#[tokio::test]
async fn what_a_later_release_has_admitted_is_left_alone() {
    let mut postgres = Postgres::start();
    let ((lost, _), (old, _)) =
        (postgres.node("lost", Duration::ZERO).await, postgres.node("old", LONG).await);
    add_tenant(&old, "acme").await;
    add_task(&lost, "acme", json!({})).await;
    enqueue(&old, "acme", Quotas::default()).await;
    old.context.database.write(&sql!("UPDATE tasks SET cancel_requested = 1")).await.unwrap();
    old.losses().mark_lapsed().await.unwrap();
    for (format, found) in [(2u32, 1), (3, 0)] {
        old.context.database.write(&sql!("UPDATE places SET format = $1", format)).await.unwrap();
        assert_eq!(old.queue().heads().await.unwrap().len(), found);
        assert_eq!(old.queue().to_cancel(true, 9).await.unwrap().len(), found);
        assert_eq!(old.losses().placements_on_lost_nodes(9).await.unwrap().len(), found);
    }
}

#[tokio::test]
async fn claims_of_several_tasks_take_the_oldest_and_stay_within_each_quota() {
    let mut postgres = Postgres::start();
    let mut nodes = Vec::new();
    for name in ["a", "b", "c", "d"] {
        nodes.push(postgres.node(name, LONG).await.0);
    }
    let size = task_of("any", json!({})).0.resources;
    for (tenant, quotas) in [
        ("tasks", Quotas { running_tasks: Some(13), ..Quotas::default() }),
        ("cpus", Quotas { cpus: Some(13 * size.cpus), ..Quotas::default() }),
        ("memory", Quotas { memory_mib: Some(14 * size.memory_mib - 1), ..Quotas::default() }),
    ] {
        add_tenant(&nodes[0], tenant).await;
        let mut queued = Vec::new();
        for _ in 0..30 {
            queued.push(enqueue(&nodes[0], tenant, quotas).await.0.id);
        }
        let heads = nodes[0].queue().heads().await.unwrap();
        let line = &heads.iter().find(|head| head.tenant == tenant).unwrap().line;
        let claim = async |node: &Store| {
            let claim = Claim { line, allowed: Resources::allowed_by(&quotas), is_warm: true, most: 5 };
            Vec::from_iter(node.queue().claim(claim).await.unwrap().iter().map(|row| row.task.id))
        };
        assert_eq!(claim(&nodes[0]).await, queued[..5]);
        let claimed = futures_util::future::join_all(nodes.iter().map(claim)).await;
        assert_eq!(BTreeSet::from_iter(claimed.concat()).len(), 8, "{tenant}");
        assert_eq!(nodes[0].placements().usage_of(Some(tenant)).await.unwrap()[..2], [17, 13]);
        for (node, ids) in nodes.iter().zip(claimed) {
            let here = node.placements().ids_here().await.unwrap();
            assert!(ids.is_sorted() && ids.iter().all(|id| here.contains(id)));
        }
        assert!(claim(&nodes[0]).await.is_empty());
    }
}
