//! A 1 GiB artifact in and out, a busy queue, and a million stored tasks against a thousand. `tests/bench/run` runs it.
#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../blackbox/fixture/mod.rs"]
mod fixture;

use std::io::{self, Read};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fixture::*;
use nix::sys::signal::Signal;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use reqwest::blocking::{Body, Client};

const GIB: u64 = 1 << 30;
/// Nothing is made ahead, and the one CPU is taken, so a submission is all that happens.
const SETTINGS: &str = "capacity = { cpus = 1, pool_memory_mib = 0 }\ndrain_seconds = 0";
const CLIENTS: usize = 32;
const ROUNDS: usize = 5;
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

/// A caller with a connection of its own, which it keeps open.
struct Submitter {
    http: Client,
    url: String,
    key: String,
}

impl Submitter {
    /// Submits one task too, so that the connection is open before anything is timed.
    fn new(daemon: &Daemon, key: &str) -> Self {
        let http = Client::builder().no_proxy().tls_certs_only([]).timeout(DEADLINE).build().unwrap();
        let submitter = Self { http, url: format!("{}/v1/tasks", daemon.url), key: key.into() };
        submitter.submit();
        submitter
    }

    /// Queues a `true`, and returns how many milliseconds that took.
    fn submit(&self) -> f64 {
        let start = Instant::now();
        let request = self.http.post(&self.url).bearer_auth(&self.key).json(&json!({"command": "true"}));
        Daemon::ok(request).bytes().unwrap();
        start.elapsed().as_secs_f64() * 1000.0
    }
}

/// A server whose only CPU is taken, so that every task stays queued, and clients of one tenant for it.
fn blocked_server() -> (Daemon, Vec<Submitter>) {
    let daemon = Daemon::with(
        "capacity = { cpus = 1, pool_memory_mib = 0, queued_tasks = 100000 }\ndrain_seconds = 0",
    );
    daemon.begin(json!({"command": "echo; sleep 3000", "timeout_seconds": 3000}));
    let clients = (0..CLIENTS).map(|_| Submitter::new(&daemon, &daemon.key)).collect();
    (daemon, clients)
}

/// The clients queue `count` tasks between them. Returns how many they queued a second.
fn submit_together(clients: &[Submitter], count: usize) -> f64 {
    let start = Instant::now();
    thread::scope(|scope| {
        for (first, client) in clients.iter().enumerate() {
            scope.spawn(move || {
                for _ in (first..count).step_by(clients.len()) {
                    client.submit();
                }
            });
        }
    });
    count as f64 / start.elapsed().as_secs_f64()
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn many_clients() {
    let (_daemon, clients) = blocked_server();
    let rounds = [(); ROUNDS].map(|()| [1, CLIENTS].map(|count| submit_together(&clients[..count], 1600)));
    let [one, many] = [0, 1].map(|case| median(rounds.map(|rates| rates[case])));
    println!(
        "Submissions a second: {one:.0} by one client, {many:.0} by {CLIENTS}: {:.2} (target: at least 3)",
        many / one
    );
}

/// Returns once none of the tenant's tasks is queued, which may be after the response.
fn cancel_queued(daemon: &Daemon) -> usize {
    let response = daemon.call(Method::POST, "/v1/tasks/cancel?state=queued", json!({}));
    while daemon.call(Method::GET, "/v1/tasks?state=queued&limit=1", json!({}))["items"] != json!([]) {
        thread::sleep(Duration::from_millis(10));
    }
    response["cancelled"].as_array().unwrap().len()
}

fn submit_beside_cancel() {
    const CANCELLED: usize = 2000;
    let (daemon, clients) = blocked_server();
    cancel_queued(&daemon);
    let other = Submitter::new(&daemon, &daemon.install.create_key("--tenant other --owner ci"));
    let rounds = [(); ROUNDS].map(|()| {
        submit_together(&clients, CANCELLED);
        let usual = median((0..201).map(|_| other.submit()));
        thread::scope(|scope| {
            let cancel = scope.spawn(|| cancel_queued(&daemon));
            let mut slowest = other.submit();
            while !cancel.is_finished() {
                slowest = slowest.max(other.submit());
            }
            assert_eq!(cancel.join().unwrap(), CANCELLED);
            [usual, slowest]
        })
    });
    let [usual, slowest] = [0, 1].map(|case| median(rounds.map(|times| times[case])));
    println!(
        "A submission: usually {usual:.2} ms, and the slowest {slowest:.2} ms while another tenant cancels \
         {CANCELLED} tasks: {:.2} (target: at most 10)",
        slowest / usual
    );
}

/// The server's resident memory, without the files that it maps.
fn anonymous_kib(daemon: &Daemon) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    size.trim_end_matches("kB").trim().parse().unwrap()
}

fn queued_memory() {
    const QUEUED: usize = 20_000;
    let (daemon, clients) = blocked_server();
    // The first tasks also pay for threads, buffers and the database's cache.
    submit_together(&clients, 2000);
    let before = anonymous_kib(&daemon);
    submit_together(&clients, QUEUED);
    let after = anonymous_kib(&daemon);
    println!(
        "The server's memory: {before:.0} KiB, and {after:.0} KiB with {QUEUED} more tasks queued: \
         {:.2} KiB for each (target: at most 4)",
        (after - before) / QUEUED as f64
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

fn cpu_ms(daemon: &Daemon) -> f64 {
    let clock = clock_getcpuclockid(Pid::from_raw(daemon.pid().cast_signed())).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64() * 1000.0
}

/// Each running task of a tenant reads its settings again when one of the tenant's secrets changes.
fn changes_beside_running_tasks() {
    const RUNNING: usize = 50;
    const CHANGES: usize = 200;
    let daemon = Daemon::with(
        "capacity = { cpus = 100, pool_memory_mib = 0 }\ndrain_seconds = 0\nsizes.small = { cpus = 1, memory_mib = 128, disk_mib = 64 }",
    );
    let other = daemon.install.create_key("--tenant other --owner ci");
    let send = |key: &str, method, path: &str| {
        let secret = json!({"name": "token", "hosts": ["api.test"], "value": "eight or more bytes"});
        Daemon::ok(
            daemon.http.request(method, format!("{}{path}", daemon.url)).bearer_auth(key).json(&secret),
        );
    };
    let cost = |key: &str| {
        median([(); ROUNDS].map(|()| {
            let before = cpu_ms(&daemon);
            (0..CHANGES).for_each(|_| send(key, Method::PUT, "/v1/secrets/token"));
            (cpu_ms(&daemon) - before) / CHANGES as f64
        }))
    };
    [&other, &daemon.key].into_iter().for_each(|key| send(key, Method::POST, "/v1/secrets"));
    let idle = cost(&other);
    for _ in 0..RUNNING {
        daemon.begin(json!({"command": "echo; sleep 3000", "timeout_seconds": 3000}));
    }
    let [beside, own] = [&other, &daemon.key].map(|key| cost(key) / idle);
    println!(
        "A change to a secret takes {idle:.2} ms of the server's CPU. With {RUNNING} tasks running, it takes \
         {beside:.2} times that if they are another tenant's (target: no more), and {own:.2} times if they are its own"
    );
}

fn main() {
    large_artifact();
    many_clients();
    submit_beside_cancel();
    queued_memory();
    changes_beside_running_tasks();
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
