//! Simulated workers on a real queue. They choose and claim as a node does, and run nothing. `fleet.rs` starts it.
//!
//! Each worker has room for CAPACITY tasks. It claims until it is full, and then all of its tasks end at once. A
//! worker with less free capacity makes smaller claims, and so more of them.
//!
//! Usage: claims CONFIG WORKERS CAPACITY TASKS (claim | finish)
#![cfg(test)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embercell_policy::config::Config;
use embercell_policy::fairness::{Availability, Choice, choose};
use embercell_policy::resources::Resources;
use embercell_store::{Store, Unfinished};
use embercell_types::node::{Peer, Report};
use embercell_types::record::{State, Task};
use serde_json::json;

async fn join(mut config: Config, number: usize) -> Store {
    config.state_dir.push(format!("simulated-{number}"));
    config.fleet.database_connections = 1;
    let store = Store::named_by(&config).await.unwrap();
    let name = format!("simulated-{number}");
    let address = "127.0.0.1:1".parse().unwrap();
    let own = Peer { id: store.node().into(), term: 0, name, address, certificate: Vec::new() };
    store.leases().join(&own, "simulated", Duration::from_secs(3600)).await.unwrap();
    store.queue().heads().await.unwrap();
    store
}

/// Claims between one and `free` tasks.
async fn claim(store: &Store, report: &Report, free: u64) -> Vec<Unfinished> {
    let in_time = Resources::allowed_by(&Default::default());
    let availability = Availability { now: Resources { tasks: free, ..in_time }, in_time };
    let began = Instant::now();
    loop {
        assert!(began.elapsed().as_secs() < 60, "the queue has run dry");
        let heads = store.queue().heads().await.unwrap();
        if let Choice::Take(claim) = choose(&heads, Default::default(), report, availability, |_| true) {
            let claimed = store.queue().claim(claim).await.unwrap();
            if !claimed.is_empty() {
                return claimed;
            }
        }
    }
}

async fn finish(store: &Store, task: Task) {
    let running = Task { state: State::Running, ..task };
    assert!(store.tasks().mark_running(&running).await.unwrap());
    let done =
        Task { state: State::Succeeded, done: true, ended_at: Some(jiff::Timestamp::now()), ..running };
    assert!(store.tasks().end_attempt(&done, None, &Default::default()).await.unwrap());
}

/// Returns how long each claim took, with the reading of the queue's heads before it.
async fn work(store: Store, capacity: u64, left: Arc<AtomicU64>, finishes: bool) -> Vec<Duration> {
    let report =
        serde_json::from_value(json!({"tiers": [{"tier": "untrusted", "runtime": "gvisor"}]})).unwrap();
    let mut times = Vec::new();
    while let Ok(before) =
        left.fetch_update(Relaxed, Relaxed, |left| (left > 0).then(|| left.saturating_sub(capacity)))
    {
        let mut free = before.min(capacity);
        while free > 0 {
            let began = Instant::now();
            let claimed = claim(&store, &report, free).await;
            times.push(began.elapsed());
            free -= claimed.len() as u64;
            if finishes {
                for row in claimed {
                    finish(&store, row.task).await;
                }
            }
        }
    }
    times
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [config, workers, capacity, tasks, mode] =
        <[String; 5]>::try_from(Vec::from_iter(std::env::args().skip(1))).unwrap();
    let config = Config::load(Some(config.as_ref())).unwrap();
    let mut stores = Vec::new();
    for number in 0..workers.parse().unwrap() {
        stores.push(join(config.clone(), number).await);
    }
    let capacity: u64 = capacity.parse().unwrap();
    let tasks: u64 = tasks.parse().unwrap();
    let left = Arc::new(AtomicU64::new(tasks));
    let began = Instant::now();
    let workers = stores
        .into_iter()
        .map(|store| tokio::spawn(work(store, capacity, Arc::clone(&left), mode == "finish")));
    let mut times = futures_util::future::try_join_all(workers).await.unwrap().concat();
    let per_second = tasks as f64 / began.elapsed().as_secs_f64();
    times.sort_unstable();
    let median_ms = times[times.len() / 2].as_secs_f64() * 1000.0;
    let tasks_per_claim = tasks as f64 / times.len() as f64;
    println!(
        "{}",
        json!({"per_second": per_second, "median_ms": median_ms, "tasks_per_claim": tasks_per_claim})
    );
}
