//! Simulated workers on a real queue. They choose and claim as a node does, and run nothing. `fleet.rs` starts it.
//!
//! Usage: claims CONFIG WORKERS TASKS (claim | finish)
#![cfg(test)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embercell_policy::config::Config;
use embercell_policy::fairness::{Availability, Choice, choose};
use embercell_policy::resources::Resources;
use embercell_store::Store;
use embercell_types::node::Peer;
use embercell_types::record::{State, Task};
use serde_json::json;

async fn join(mut config: Config, number: usize) -> Store {
    config.state_dir.push(format!("simulated-{number}"));
    config.fleet.database_connections = 1;
    let store = Store::named_by(&config).await.unwrap();
    let (name, address) = (format!("simulated-{number}"), "127.0.0.1:1".parse().unwrap());
    let own = Peer { id: store.node().into(), term: 0, name, address, certificate: Vec::new() };
    store.leases().join(&own, "simulated", Duration::from_secs(3600)).await.unwrap();
    store.queue().heads().await.unwrap();
    store
}

/// Returns how long each claim took, with the look that went before it.
async fn work(store: Store, left: Arc<AtomicUsize>, finishes: bool) -> Vec<Duration> {
    let report =
        serde_json::from_value(json!({"tiers": [{"tier": "untrusted", "runtime": "gvisor"}]})).unwrap();
    let (room, mut times) = (Resources::allowed_by(&Default::default()), Vec::new());
    while left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
        let began = Instant::now();
        let task = loop {
            assert!(began.elapsed().as_secs() < 60, "the queue has run dry");
            let heads = store.queue().heads().await.unwrap();
            let choice = choose(
                &heads,
                Default::default(),
                &report,
                Availability { now: room, in_time: room },
                |_| true,
            );
            if let Choice::Take(claim) = choice
                && let Some(claimed) = store.queue().claim(claim).await.unwrap().pop()
            {
                break claimed.task;
            }
        };
        times.push(began.elapsed());
        if finishes {
            let running = Task { state: State::Running, ..task };
            assert!(store.tasks().mark_running(&running).await.unwrap());
            let done = Task {
                state: State::Succeeded,
                done: true,
                ended_at: Some(jiff::Timestamp::now()),
                ..running
            };
            assert!(store.tasks().end_attempt(&done, None, &Default::default()).await.unwrap());
        }
    }
    times
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [config, workers, tasks, mode] =
        <[String; 4]>::try_from(Vec::from_iter(std::env::args().skip(1))).unwrap();
    let (config, mut stores) = (Config::load(Some(config.as_ref())).unwrap(), Vec::new());
    for number in 0..workers.parse().unwrap() {
        stores.push(join(config.clone(), number).await);
    }
    let (left, began) = (Arc::new(AtomicUsize::new(tasks.parse().unwrap())), Instant::now());
    let workers =
        stores.into_iter().map(|store| tokio::spawn(work(store, Arc::clone(&left), mode == "finish")));
    let mut times = futures_util::future::try_join_all(workers).await.unwrap().concat();
    let (per_second, middle) = (times.len() as f64 / began.elapsed().as_secs_f64(), times.len() / 2);
    println!(
        "{}",
        json!({"per_second": per_second, "median_ms": times.select_nth_unstable(middle).1.as_secs_f64() * 1000.0})
    );
}
