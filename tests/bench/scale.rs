//! A 1 GiB artifact in and out, and a million stored tasks against a thousand. `tests/bench/run` runs it.
#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../blackbox/fixture/mod.rs"]
mod fixture;

use std::io::{self, Read};
use std::time::Instant;

use fixture::*;
use nix::sys::signal::Signal;
use reqwest::blocking::Body;

const GIB: u64 = 1 << 30;
/// Nothing is made ahead, and the one CPU is taken, so a submission is all that happens.
const SETTINGS: &str = "capacity = { cpus = 1, pool_memory_mib = 0 }\ndrain_seconds = 0";
const LISTS: [&str; 5] =
    ["", "state=succeeded,failed", "state=failed,timed_out", "label=kind=bench", "label=kind=other"];

fn large_artifact() {
    let daemon = Daemon::with("limits.output_mib = 1024");
    let body = Body::sized(io::repeat(b'x').take(GIB), GIB);
    let upload: Value = Daemon::ok(daemon.request(Method::POST, "/v1/uploads").body(body)).json().unwrap();
    let files = json!([{"path": "big", "upload": upload["id"]}]);
    let task = daemon.run(json!({"command": "cat big", "files": files, "artifacts": ["big"]}));
    assert_eq!(task["artifacts"][0]["sha256"], upload["sha256"], "{task:#}");
    for part in ["/artifacts/big", "/stdout"] {
        assert_eq!(io::copy(&mut daemon.get(&task, part), &mut io::sink()).unwrap(), GIB);
    }
    println!(
        "1 GiB in, and out as an artifact and as output: the server's peak is {} MiB",
        daemon.peak_memory_mib()
    );
}

/// One task really runs. The others are copies of its rows: its record, receipt, label and audit entry.
fn with_tasks(count: u32) -> Daemon {
    let mut daemon = Daemon::with(SETTINGS);
    stdout(&daemon.run(json!({"command": "true", "labels": {"kind": "bench"}})));
    daemon.stop(Signal::SIGTERM);
    let copies = format!(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
        CREATE TEMP TABLE one AS SELECT * FROM tasks;
        CREATE TEMP TABLE ids AS SELECT value, printf('00000000-0000-7000-8000-%012x', value) AS new FROM generate_series(2, {count});
        INSERT INTO tasks (id, tenant, owner, node, state, ended_at, record, receipt)
          SELECT new, tenant, owner, node, state, ended_at, replace(record, id, new), receipt FROM ids CROSS JOIN one;
        INSERT INTO task_labels SELECT new, 'kind', 'bench' FROM ids;
        CREATE TEMP TABLE admitted AS SELECT * FROM audit WHERE action = 'task.admitted';
        INSERT INTO audit SELECT node, number + value, time, tenant, action, sha256, entry FROM ids CROSS JOIN admitted;"
    );
    let database = daemon.install.state_dir().join("embercell.db");
    // It takes longer than the fixture waits for a command.
    assert!(daemon.install.program("sqlite3").arg(database).arg(copies).output().unwrap().status.success());
    shell("sync");
    daemon.start_again();
    daemon.begin(json!({"command": "echo; sleep 3000", "timeout_seconds": 3000}));
    daemon
}

/// The two take turns.
fn compare(name: &str, samples: usize, daemons: &mut [Daemon; 2], mut step: impl FnMut(&mut Daemon)) {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..samples {
        for (daemon, times) in daemons.iter_mut().zip(&mut times) {
            let start = Instant::now();
            step(daemon);
            times.push(start.elapsed());
        }
    }
    let [few, many] = times.map(|mut times| times.select_nth_unstable(samples / 2).1.as_secs_f64() * 1000.0);
    println!("{name:32}{few:12.2}{many:12.2}{:8.2}", many / few);
}

fn main() {
    large_artifact();
    let mut daemons = [1000, setting("STORED_TASKS", 1_000_000) as u32].map(with_tasks);
    println!("{:32}{:>12}{:>12}{:>8}", "median ms", "1,000", "many", "ratio");
    for query in LISTS {
        let list = |daemon: &mut Daemon| {
            drop(Daemon::ok(daemon.request(Method::GET, &format!("/v1/tasks?{query}"))).bytes())
        };
        compare(&format!("list {query}"), 51, &mut daemons, list);
    }
    compare("start-up", 11, &mut daemons, |daemon| daemon.restart_with(SETTINGS));
    compare("submit", 201, &mut daemons, |daemon| drop(daemon.submit(json!({"command": "true"}))));
}
