use std::time::Duration;

use embercell_policy::Caller;
use futures_util::future::join_all;
use serde_json::json;

use crate::error::Error;
use crate::testing::TestHost;

fn refused_by<T>(outcome: Result<T, Error>) -> Option<&'static str> {
    match outcome.err()? {
        Error::OverQuota { name, .. } => Some(name),
        Error::QueueFull => Some("queue_full"),
        other => panic!("{other}"),
    }
}

#[tokio::test]
async fn a_tenant_gets_a_burst_and_then_its_rate() {
    let host = TestHost::with(1, |config| config.quotas.requests_per_second = Some(10)).await;
    let (a, b) = (host.user_of("a").await, host.user_of("b").await);
    tokio::time::pause();
    let allowed = async |caller: &Caller| {
        let outcomes = join_all((0..100).map(|_| host.quotas.count_request(caller))).await;
        outcomes.iter().filter(|outcome| outcome.is_ok()).count()
    };
    assert_eq!([allowed(&a).await, allowed(&a).await, allowed(&b).await], [10, 0, 10]);
    tokio::time::advance(Duration::from_millis(300)).await;
    assert_eq!(allowed(&a).await, 3);
    tokio::time::advance(Duration::from_secs(3600)).await;
    assert_eq!(allowed(&a).await, 10);
    assert_eq!(allowed(&Caller::host()).await, 100);
}

#[tokio::test]
async fn with_no_queue_a_task_over_any_quota_is_refused() {
    for quota in ["running_tasks", "cpus", "memory_mib"] {
        let host = TestHost::with(8, |_| ()).await;
        host.set_quotas("a", json!({"queued_tasks": 0, quota: if quota == "memory_mib" { 1000 } else { 1 }}))
            .await;
        let running = host.enter("a").await.unwrap();
        assert_eq!(refused_by(host.enter("a").await), Some("queued_tasks"), "{quota}");
        assert!(!host.enter("b").await.unwrap().must_wait());
        drop(running);
        assert_eq!(refused_by(host.enter("a").await), None, "{quota}");
    }
}

#[tokio::test]
async fn one_tenant_cannot_fill_the_queue_unless_its_quota_says_so() {
    let host = TestHost::with(1, |config| config.capacity.queued_tasks = 22).await;
    let _running = host.enter("a").await.unwrap();
    let fill = async |tenant| {
        let outcomes = join_all((0..30).map(|_| host.enter(tenant))).await;
        Vec::from_iter(outcomes.into_iter().flatten())
    };
    let queued = fill("a").await;
    assert_eq!((queued.len(), refused_by(host.enter("a").await)), (20, Some("queue_full")));
    assert_eq!(refused_by(host.enter("b").await), None);
    host.set_quotas("a", json!({"queued_tasks": 100})).await;
    let more = fill("a").await;
    assert_eq!((more.len(), refused_by(host.enter("b").await)), (2, Some("queue_full")));
}

#[tokio::test]
async fn a_change_reaches_only_its_own_tenants_work() {
    let host = TestHost::with(8, |config| config.quotas.running_tasks = Some(1)).await;
    let _running = host.enter("a").await.unwrap();
    let waiting = host.enter("a").await.unwrap();
    let (a, b) = (host.tenants.watch("a").await.unwrap(), host.tenants.watch("b").await.unwrap());
    assert!(waiting.must_wait());
    host.set_quotas("a", json!({"running_tasks": 2})).await;
    assert_eq!((waiting.must_wait(), a.is_current(), b.is_current()), (false, false, true));

    let a = host.tenants.watch("a").await.unwrap();
    let key = serde_json::from_value(json!({"tenant": "b"})).unwrap();
    host.tenants.accounts().create_key(&Caller::host(), key).await.unwrap();
    let [key] = &host.tenants.accounts().keys(&Caller::host(), Some("b"), None, 9).await.unwrap().items[..]
    else {
        panic!()
    };
    host.tenants.accounts().revoke_key(&Caller::host(), key.id).await.unwrap();
    host.quotas.notice_changes().await.unwrap();
    assert_eq!((a.is_current(), b.is_current()), (true, false));

    host.tenants.mark_all_changed().await;
    assert!(!a.is_current());
}

#[tokio::test]
async fn a_submit_does_not_put_back_the_quotas_that_it_read_before_a_change() {
    let host = TestHost::with(8, |_| ()).await;
    let stale = host.tenants.watch("a").await.unwrap();
    host.set_quotas("a", json!({"running_tasks": 1})).await;
    host.quotas.apply("a", stale).await.unwrap();
    let _running = host.enter("a").await.unwrap();
    assert!(host.enter("a").await.unwrap().must_wait());
}
