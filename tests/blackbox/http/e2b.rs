//! E2B's protocol by hand, for what its SDKs never send.

use std::io::{Read, Write};

use crate::fixture::*;

fn create(daemon: &Daemon, body: Value) -> Value {
    let request = daemon.http.post(format!("{}/sandboxes", daemon.url)).header("x-api-key", &daemon.key);
    Daemon::ok(request.json(&body)).json().unwrap()
}

fn head_of_frame(length: usize) -> Vec<u8> {
    [&[0][..], &(length as u32).to_be_bytes()].concat()
}

#[test]
fn a_no_to_the_internet_stands_wherever_it_is_said() {
    let daemon = Daemon::with("egress.allow = ['ok.test']\ne2b.allow = ['ok.test']");
    for (outer, inner, allowed) in [
        (None, None, json!(["ok.test"])),
        (None, Some(false), json!([])),
        (Some(true), Some(false), json!([])),
        (Some(false), Some(true), json!([])),
    ] {
        let body = json!({"allow_internet_access": outer, "network": {"allow_internet_access": inner}});
        let sandbox = json!({"id": create(&daemon, body)["sandboxID"]});
        assert_eq!(daemon.look(&sandbox, "")["egress"]["requested"]["allow"], allowed, "{outer:?} {inner:?}");
        Daemon::ok(daemon.at(Method::DELETE, &sandbox, ""));
    }
}

#[test]
fn a_command_waits_for_a_reader_that_is_behind() {
    let daemon = Daemon::with("limits.output_mib = 1");
    let made = create(&daemon, json!({}));
    let message = json!({"process": {"cmd": "head", "args": ["-c", "40000000", "/dev/zero"]}}).to_string();
    let start = daemon.http.post(format!("{}/process.Process/Start", daemon.url));
    let start = start
        .header("e2b-sandbox-id", text(&made["sandboxID"]))
        .header("x-access-token", text(&made["envdAccessToken"]));
    let events = Daemon::ok(start.body([head_of_frame(message.len()), message.into_bytes()].concat()));

    let sandbox = json!({"id": made["sandboxID"]});
    let command = format!("/commands/{}?wait=3", text(&daemon.look(&sandbox, "/commands")["items"][0]["id"]));
    assert_eq!(daemon.look(&sandbox, &command)["state"], "running");
    let events = events.text().unwrap();
    assert!(events.len() > 40_000_000 * 4 / 3 && events.contains("exit status 0"), "{}", events.len());
}

#[test]
fn unfinished_frames_of_input_count_against_their_tenant() {
    let daemon = Daemon::start();
    let made = create(&daemon, json!({}));
    let (id, token) = (text(&made["sandboxID"]), text(&made["envdAccessToken"]));
    let head =
        format!("Host: a\r\ne2b-sandbox-id: {id}\r\nx-access-token: {token}\r\nContent-Length: 999999999");
    let open = || {
        let mut connection = daemon.connect();
        write!(connection, "POST /process.Process/StreamInput HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        connection
    };
    // Whole ones do not add up.
    let (mut steady, whole) =
        (open(), [head_of_frame(1 << 20), b"{}".into(), vec![b' '; (1 << 20) - 2]].concat());
    (0..20).for_each(|_| steady.write_all(&whole).unwrap());

    let unfinished = [head_of_frame(8 << 20), vec![b' '; (8 << 20) - 5]].concat();
    let mut connections = [(); 33].map(|()| open());
    for connection in &mut connections {
        connection.write_all(&unfinished).and(connection.set_nonblocking(true)).unwrap();
    }
    let mut answers = Vec::new();
    eventually("one is refused", || {
        connections.iter_mut().for_each(|connection| drop(connection.read_to_end(&mut answers)));
        String::from_utf8_lossy(&answers).contains("arriving_json_mib")
    });
    steady.set_nonblocking(true).unwrap();
    assert_eq!(steady.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}
