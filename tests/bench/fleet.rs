//! A warm task on a fleet's node against a single host, and the queue under simulated workers. `tests/bench/run` runs it.
#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../blackbox/fixture/mod.rs"]
mod fixture;

use std::time::Instant;

use fixture::*;
use nix::sys::signal::Signal;

const TENANTS: u32 = 4;
const TASKS_PER_WORKER: u32 = 16;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The three take turns, each with a full pool. Returns the node that runs nothing.
fn warm_tasks(fleet: &Fleet) -> Daemon {
    let (node, front) = (fleet.node("node", ""), fleet.node("front", "capacity.pool_memory_mib = 0"));
    front.install.manage("nodes drain front");
    let single = fleet.host();
    fleet.import_base(&single);
    let single = Daemon::on(single);
    println!(
        "{:24}{:>12}{:>12}{:>8}{:>14}{:>8}",
        "median ms", "one host", "a node", "ratio", "another node", "ratio"
    );
    let files = json!([{"path": "in", "content": "x".repeat(20_000)}]);
    for (name, request) in [
        ("echo", json!({"command": ["echo", "hello"]})),
        ("a file in and out", json!({"command": ["cp", "in", "out"], "files": files, "artifacts": ["out"]})),
    ] {
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..setting("SAMPLES", 41) {
            for (taker, times) in [&single, &node, &front].into_iter().zip(&mut times) {
                [&single, &node].into_iter().for_each(|runner| drop(runner.until_pool_is_full()));
                let began = Instant::now();
                let task = taker.call(Method::POST, "/v1/tasks?wait=60", request.clone());
                times.push(began.elapsed().as_secs_f64() * 1000.0);
                assert_includes(&task, &json!({"state": "succeeded", "isolation": {"start": "pool"}}));
            }
        }
        let [one, own, other] = times.map(median);
        println!("{name:24}{one:12.1}{own:12.1}{:8.2}{other:14.1}{:8.2}", own / one, other / one);
    }
    front
}

/// The queue comes to hold `count` copies of a real task's rows, shared among the tenants.
fn fill(fleet: &Fleet, count: u64) {
    fleet.sql(&format!(
        "TRUNCATE tasks, places, holdings CASCADE;
        CREATE TEMP TABLE ids AS SELECT '00000000-0000-7000-8000-' || lpad(to_hex(n), 12, '0') AS new, 't' || n % {TENANTS} AS whose
          FROM generate_series(1, {count}) AS n;
        INSERT INTO tasks (id, tenant, owner, node, state, plan, record)
          SELECT new, whose, owner, '', state, plan, replace(replace(record, id, new), 'acme', whose) FROM ids, model_task;
        INSERT INTO places SELECT new, whose, NULL, origin, line || whose, shape, format, cpus, memory_mib, 0, 0, 0, 1 FROM ids, model_place;
        INSERT INTO holdings (tenant, waiting) SELECT whose, COUNT(*) FROM ids GROUP BY whose"
    ));
    // Or the clearing up after this load would run beside the measurement.
    ["VACUUM ANALYZE", "CHECKPOINT"].into_iter().for_each(|statement| drop(fleet.sql(statement)));
}

fn queue(fleet: &Fleet, mut front: Daemon, program: &str) {
    front.submit(json!({"command": "true"}));
    front.stop(Signal::SIGTERM);
    fleet.sql(&format!(
        "CREATE TABLE model_task AS SELECT * FROM tasks WHERE ended_at IS NULL; CREATE TABLE model_place AS SELECT * FROM places;
        INSERT INTO tenants SELECT 't' || n, settings, 0, 0 FROM tenants, generate_series(0, {TENANTS} - 1) AS n"
    ));
    let measure = |workers: u32, capacity: u32, tasks: u32, mode: &str, figure: &str| {
        let mut claims = front.install.program(program);
        let numbers = [workers, capacity, tasks].map(|number| number.to_string());
        let finished = run(claims.arg("embercell.toml").args(numbers).arg(mode));
        serde_json::from_str::<Value>(&finished.stdout).unwrap()[figure].as_f64().unwrap()
    };
    let rounds =
        || median((0..5).map(|_| (fill(fleet, 100), measure(1, 1, 51, "claim", "median_ms")).1).collect());
    let short = rounds();
    fill(fleet, 100_000);
    let long = median((0..5).map(|_| measure(1, 1, 51, "claim", "median_ms")).collect());
    let short = (short + rounds()) / 2.0;
    println!("One claim: {short:.2} ms with 100 queued, {long:.2} ms with 100,000: {:.2}", long / short);
    let [single, batched] = [1, TASKS_PER_WORKER].map(|capacity| {
        fill(fleet, 100_000);
        measure(100, capacity, 20_000, "claim", "per_second")
    });
    println!(
        "100 simulated workers claim {batched:.0} tasks a second (target: at least 2,000), \
         and {single:.0} with room for one task each: {:.2}",
        batched / single
    );
    let finished = measure(100, TASKS_PER_WORKER, 5_000, "finish", "per_second");
    println!("They claim, start and end {finished:.0} a second");
}

fn main() {
    let program = std::env::args().nth(1).unwrap();
    with_fleet(|fleet| queue(fleet, warm_tasks(fleet), &program));
}
