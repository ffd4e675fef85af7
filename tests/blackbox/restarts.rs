//! What becomes of tasks when the daemon stops, dies or comes back.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::fixture::*;

const IDLE: &str = "echo up; sleep 3000";

fn daemon(more: &str) -> Daemon {
    Daemon::with(&format!("drain_seconds = 0\ncapacity.pool_memory_mib = 0\n{more}"))
}

fn outcome(task: &Value) -> Value {
    json!([task["state"], task["error"]["code"], task["attempt"]])
}

#[test]
fn a_running_task_is_adopted_whole_and_a_queued_one_stays_queued() {
    let mut daemon = daemon("capacity.cpus = 1");
    let (input, part) = (numbered_bytes(3 << 20), 1 << 20);
    let script = "echo $A; tee out; echo $A >&2";
    let running =
        daemon.begin(json!({"command": script, "env": {"A": "a"}, "stdin_open": true, "artifacts": ["out"]}));
    let files = json!([{"path": "f", "content": "file "}]);
    let queued = daemon.submit(
        json!({"command": "cat f -; echo $A", "env": {"A": "env"}, "files": files, "stdin_open": true}),
    );
    daemon.post(&queued, "/stdin?close=true", "input ");

    for (bytes, ending) in input.chunks(part).zip([Signal::SIGKILL, Signal::SIGTERM]) {
        let before = daemon.current(&running)["stdout"]["size_bytes"].clone();
        daemon.post(&running, "/stdin", bytes);
        eventually("output flows", || daemon.current(&running)["stdout"]["size_bytes"] != before);
        let offset = daemon.bytes(&running, "/stdout").len();
        daemon.stop(ending);
        daemon.start_again();
        daemon.get(&running, &format!("/stdout?offset={offset}"));
        assert_eq!(
            [&running, &queued].map(|task| daemon.current(task)["state"].clone()),
            ["running", "queued"]
        );
    }
    daemon.post(&running, "/stdin?close=true", &input[2 * part..]);
    let running = daemon.wait(&running);
    assert_eq!(
        (outcome(&running), &running["stdout"]["truncated"]),
        (json!(["succeeded", null, 1]), &json!(false))
    );
    assert!(daemon.bytes(&running, "/stdout") == [b"a\n", &input[..]].concat());
    assert_eq!(
        json!([running["stderr"]["preview"], running["artifacts"][0]["sha256"]]),
        json!(["a\n", sha256(&input)])
    );
    assert_eq!(stdout(&daemon.wait(&queued)), "file input env\n");
    daemon.until_no_sandbox_is_left();
}

#[test]
fn input_that_meets_a_stop_is_told_to_come_again_and_never_that_it_is_closed() {
    // Clearing the pool draws the stop out.
    let mut daemon = Daemon::with("drain_seconds = 0");
    let task = daemon.begin(json!({"command": "echo; wc -c", "stdin_open": true}));
    daemon.until_pool_is_full();
    // A stopping server hears only connections that were open already.
    let connection = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let send = || {
        let request = daemon.on_task(Method::POST, &task, "/stdin?offset=0").body("x").build().unwrap();
        connection.execute(request).and_then(|answer| answer.text()).ok()
    };
    send().unwrap();
    signal(daemon.pid(), Signal::SIGTERM);
    let started = Instant::now();
    while let Some(answer) = send().filter(|_| started.elapsed() < DEADLINE) {
        assert!(!answer.contains("stdin_closed"), "{answer}");
    }
    daemon.stop(Signal::SIGTERM);
    daemon.start_again();
    daemon.post(&task, "/stdin?offset=0&close=true", "xy");
    assert_eq!(stdout(&daemon.wait(&task)), "\n2\n");
}

#[test]
fn deadlines_and_the_output_limit_hold_while_the_daemon_is_away() {
    let mut daemon = daemon("limits.output_mib = 1");
    let flood =
        daemon.begin(json!({"command": "seq 500000; echo >&2; read -r _; seq 9", "stdin_open": true}));
    first_line(daemon.get(&flood, "/stderr?follow=true"));
    let late = daemon.begin(json!({"command": "echo; sleep 13; echo late", "timeout_seconds": 12}));
    let punctual = daemon.begin(json!({"command": "echo; sleep 3; echo done", "timeout_seconds": 12}));
    daemon.stop(Signal::SIGKILL);
    std::thread::sleep(Duration::from_secs(15));
    daemon.install.configure("capacity.pool_memory_mib = 0\nlimits.output_mib = 100");
    daemon.start_again();

    assert_eq!(stdout(&daemon.wait(&punctual)), "\ndone\n");
    let late = daemon.wait(&late);
    assert_eq!(json!([late["state"], late["stdout"]["preview"]]), json!(["timed_out", "\n"]));
    daemon.post(&flood, "/stdin", "\n");
    let kept = &daemon.wait(&flood)["stdout"];
    assert_eq!(json!([kept["size_bytes"], kept["truncated"]]), json!([1 << 20, true]));
}

#[test]
fn a_task_whose_sandbox_did_not_last_is_an_error_and_runs_again_only_if_it_asked() {
    let mut daemon = daemon("");
    let request = |retries| json!({"command": "echo up; cat", "stdin_open": true, "retries": retries});
    let killed = daemon.begin(request(0));
    daemon.stop(Signal::SIGKILL);
    daemon.sandboxes()[0].kill();
    daemon.start_again();
    let killed = daemon.wait(&killed);
    assert_eq!(outcome(&killed), json!(["error", "sandbox_lost", 1]));
    assert_eq!(killed["stdout"], json!({"preview": "up\n", "size_bytes": 3, "truncated": true}));
    assert_eq!(killed["egress"]["incomplete"], true);

    // With another boot's id, the daemon must trust nothing that it finds.
    let [once, again] = [0, 1].map(|retries| daemon.begin(request(retries)));
    daemon.stop(Signal::SIGKILL);
    daemon.start_again_after("echo another >boot && mount --bind boot /proc/sys/kernel/random/boot_id");
    assert_eq!(outcome(&daemon.wait(&once)), json!(["error", "interrupted", 1]));
    daemon.post(&again, "/stdin?close=true", "");
    assert_eq!(outcome(&daemon.wait(&again)), json!(["succeeded", null, 2]));
    daemon.until_no_sandbox_is_left();
}

#[test]
fn sigterm_drains_a_failed_start_spares_what_runs_and_ctrl_c_ends_it() {
    let settings = "drain_seconds = 3000\ncapacity = { cpus = 2, pool_memory_mib = 0 }";
    let mut daemon = Daemon::with(settings);
    let (short, long) = (
        daemon.begin(json!({"command": "echo; cat", "stdin_open": true})),
        daemon.begin(json!({"command": IDLE})),
    );
    let queued = daemon.submit(json!({"command": "echo ran"}));
    signal(daemon.pid(), Signal::SIGTERM);
    eventually("it is not ready", || daemon.request(Method::GET, "/readyz").send().unwrap().status() == 503);
    assert_eq!(daemon.refusal(Method::POST, "/v1/tasks", json!({})), (503, "shutting_down".into()));
    daemon.post(&short, "/stdin?close=true", "finished");
    assert_eq!(stdout(&daemon.wait(&short)), "\nfinished");
    assert_eq!(daemon.get(&queued, "?wait=2").json::<Value>().unwrap()["state"], "queued");
    daemon.stop(Signal::SIGTERM);

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    daemon.install.configure(&format!("listen = '{}'", taken.local_addr().unwrap()));
    assert_mentions(&run(&mut daemon.install.embercell(&["serve"])).stderr, &["cannot listen"]);
    daemon.install.configure(settings);
    daemon.start_again();
    assert_eq!(stdout(&daemon.wait(&queued)), "ran\n");
    assert_eq!(daemon.current(&long)["state"], "running");

    daemon.stop(Signal::SIGINT);
    daemon.until_no_sandbox_is_left();
    daemon.start_again();
    assert_eq!(outcome(&daemon.wait(&long)), json!(["error", "interrupted", 1]));
}
