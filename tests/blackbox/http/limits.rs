use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::fixture::*;

/// Sends a request's head, and none of its body.
fn announce(daemon: &Daemon, path: &str, length: u64) -> TcpStream {
    let (mut connection, key) = (daemon.connect(), &daemon.key);
    let head =
        format!("Host: a\r\nConnection: close\r\nAuthorization: Bearer {key}\r\nContent-Length: {length}");
    write!(connection, "POST {path} HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    connection
}

fn answer(mut connection: &TcpStream) -> String {
    let mut text = String::new();
    connection.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn what_is_too_large_is_refused_before_it_is_sent_or_parsed() {
    let daemon = Daemon::with("limits.input_mib = 1");
    assert_mentions(&answer(&announce(&daemon, "/v1/tasks", 17 << 20)), &["413", "body_too_large", "16 MiB"]);
    assert_mentions(&answer(&announce(&daemon, "/v1/uploads", 2 << 20)), &["413", "limits.input_mib"]);

    let detail =
        |body: String| Daemon::refused(daemon.request(Method::POST, "/v1/tasks").body(body)).1.to_string();
    assert_mentions(
        &detail(format!(r#"{{"env": {}"#, "[".repeat(16))),
        &["malformed_json", "deeper than 16"],
    );
    let words = r#""","#.repeat(500_000);
    assert_mentions(&detail(format!(r#"{{"command": [{words}""]}}"#)), &["body_too_large", "500000 values"]);

    let with_header =
        |kib: usize| daemon.request(Method::GET, "/v1/tasks").header("a", "a".repeat(kib << 10));
    assert_eq!([100, 300].map(|kib| with_header(kib).send().unwrap().status().as_u16()), [200, 431]);
}

#[test]
fn a_client_that_stalls_or_trickles_is_let_go_and_a_slow_steady_one_is_served() {
    let daemon = Daemon::with("http.idle_seconds = 2");
    let (silent, mut half_a_head) = (daemon.connect(), daemon.connect());
    half_a_head.write_all(b"GET /healthz HTTP/1.1\r\nHo").unwrap();
    let stalled = announce(&daemon, "/v1/tasks", 10);
    let [mut trickling, mut steady] = [40, 40 << 10].map(|length| announce(&daemon, "/v1/uploads", length));
    for _ in 0..20 {
        trickling.write_all(b"ab").unwrap();
        steady.write_all(&[0; 2 << 10]).unwrap();
        std::thread::sleep(Duration::from_millis(250));
    }
    assert_mentions(&answer(&steady), &["201 Created"]);
    for slow in [&stalled, &trickling] {
        assert_mentions(&answer(slow), &["408", "body_too_slow"]);
    }
    assert_eq!([answer(&silent), answer(&half_a_head)], ["", ""]);
    assert_eq!(entries(&daemon.install.state_dir().join("uploads")).len(), 1);
}

#[test]
fn a_reader_that_takes_nothing_loses_its_place_and_one_that_only_waits_keeps_it() {
    let daemon = Daemon::with("http = { connections = 3, idle_seconds = 1 }");
    let (big, quiet) =
        (daemon.sh("head -c 64M /dev/zero"), daemon.submit(json!({"command": "cat", "stdin_open": true})));
    let waiting = daemon.get(&quiet, "/stdout?follow=true");
    let stalled = [(); 2].map(|()| daemon.get(&big, "/stdout"));
    assert_eq!(daemon.refusal(Method::GET, "/healthz", json!({})), (503, "too_many_connections".into()));

    // Reading would revive one that is not let go yet, so first others take both places.
    let mut successors = Vec::new();
    eventually("both are let go", || {
        let response = daemon.on_task(Method::GET, &quiet, "/stdout?follow=true").send().unwrap();
        successors.extend(response.error_for_status());
        successors.len() == 2
    });
    assert!(stalled.into_iter().all(|response| response.bytes().is_err()));
    drop(successors);
    let feed = || daemon.on_task(Method::POST, &quiet, "/stdin?close=true").body("at last").send().unwrap();
    eventually("there is room for input", || feed().status() == 200);
    assert_eq!(waiting.text().unwrap(), "at last");
}

#[test]
fn one_tenants_unfinished_bodies_take_only_so_much_memory() {
    let mut daemon = Daemon::start();
    let hold = |_| {
        let mut connection = announce(&daemon, "/v1/tasks", 16 << 20);
        connection.write_all(&vec![b' '; (16 << 20) - 1]).unwrap();
        connection
    };
    let held: Vec<_> = (0..16).map(hold).collect();
    let status =
        |daemon: &Daemon| daemon.refusal(Method::POST, "/v1/tasks", json!({"unknown": "a".repeat(100)})).0;
    eventually("the tenant has no room", || status(&daemon) == 429);
    let own = daemon.key.clone();
    daemon.key = daemon.install.create_key("--tenant rival");
    assert_eq!(status(&daemon), 422);
    drop(held);
    daemon.key = own;
    eventually("it has room again", || status(&daemon) == 422);
}
