//! Counts the syncs, file writes and `statvfs` calls that the server makes on its async threads, where each would
//! hold up other requests. `tests/bench/run` runs it.
#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../blackbox/fixture/mod.rs"]
mod fixture;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{fs, thread};

use fixture::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const ALWAYS_COUNTED: [&str; 6] = ["fsync", "fdatasync", "syncfs", "sync", "statfs", "fstatfs"];
/// These count if they name something under `state_dir`.
const WRITES: &str =
    "write,writev,pwrite64,fallocate,ftruncate,copy_file_range,/^(mkdir|rmdir|unlink|rename|link)";
const ROUNDS: usize = 20;

fn threads_of(daemon: &Daemon) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
    threads.map(|thread| thread.unwrap().file_name().into_string().unwrap()).collect()
}

fn use_tasks_and_sandboxes(daemon: &Daemon) {
    let upload = daemon.upload(vec![0; 100_000]);
    let files = json!([{"path": "a", "upload": upload["id"]}, {"path": "b", "content": "inline"}]);
    let task = daemon.begin(
        json!({"command": "echo; cat a b - > c", "files": files, "stdin_open": true, "artifacts": ["c"]}),
    );
    daemon.post(&task, "/stdin?close=true", "input");
    assert_eq!(daemon.wait(&task)["state"], "succeeded");
    Daemon::ok(daemon.on_task(Method::DELETE, &task, ""));

    let sandbox = daemon.create(json!({"env": {"A": "b"}, "command": "sleep 100"}));
    assert_eq!(stdout(&daemon.tell(&sandbox, "/commands", json!({"command": "echo $A"}))), "b\n");
    daemon.tell(&sandbox, "/ports", json!({"port": 8000}));
    Daemon::ok(daemon.at(Method::DELETE, &sandbox, ""));
}

/// The requests go to `front`, and `daemon` is traced.
fn count_calls(what: &str, daemon: &Daemon, front: &Daemon) {
    let threads = threads_of(daemon);
    let trace = daemon.install.path("trace");
    let mut strace = Command::new("strace")
        .args(["--decode-fds=path", "--output"])
        .arg(&trace)
        .arg(format!("--trace={},{WRITES},/^epoll_p?wait", ALWAYS_COUNTED.join(",")))
        .args(threads.iter().map(|id| format!("--attach={id}")))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut messages = BufReader::new(strace.stderr.take().unwrap()).lines();
    // It prints a line for each thread once it has attached to it, or has found it gone.
    assert_eq!(messages.by_ref().take(threads.len()).count(), threads.len());
    (0..ROUNDS).for_each(|_| use_tasks_and_sandboxes(front));
    kill(Pid::from_raw(strace.id().cast_signed()), Signal::SIGINT).unwrap();
    strace.wait().unwrap();

    let trace = fs::read_to_string(trace).unwrap();
    // The async threads are the main thread, and those that wait for events. One that hands its work over to another
    // thread meanwhile can only make the count too high.
    let thread_of = |call: &str| call.split(' ').next().unwrap().to_owned();
    let mut async_threads =
        BTreeSet::from_iter(trace.lines().filter(|call| call.contains("epoll_")).map(thread_of));
    assert!(
        async_threads.len() >= thread::available_parallelism().unwrap().get(),
        "not all async threads were traced"
    );
    async_threads.insert(daemon.pid().to_string());
    let state_dir = daemon.install.state_dir().display().to_string();
    let is_counted = |call: &&str| {
        call.contains(&state_dir) || ALWAYS_COUNTED.iter().any(|name| call.contains(&format!(" {name}(")))
    };
    let calls = Vec::from_iter(
        trace.lines().filter(|call| async_threads.contains(&thread_of(call))).filter(is_counted),
    );
    calls.iter().take(40).for_each(|call| println!("  {}", call.replace(&state_dir, "STATE_DIR")));
    println!(
        "Syncs, writes and statvfs calls on the async threads of {what}, for {ROUNDS} tasks and {ROUNDS} sandboxes: {} (target: none)",
        calls.len()
    );
}

fn main() {
    let daemon = Daemon::start();
    daemon.until_pool_is_full();
    count_calls("a single host", &daemon, &daemon);
    with_fleet(|fleet| {
        let worker = fleet.node("worker", "");
        let front = fleet.node("front", "");
        front.install.manage("nodes drain front");
        worker.until_pool_is_full();
        front.until_pool_is_full();

        count_calls("a node that runs the work", &worker, &front);
        count_calls("a node that passes it on", &front, &front);
    });
}
