//! What commands, callers and tenants share: the room for output, a command's input, and the host.

use std::io::{Read, Write};
use std::time::Duration;

use crate::fixture::*;

#[test]
fn old_results_make_room_for_new_ones_and_a_follower_misses_nothing() {
    let daemon = Daemon::with("limits.output_mib = 1");
    let sandbox = daemon.create(json!({}));
    let print = |bytes: u32| {
        daemon.tell(&sandbox, "/commands", json!({"command": format!("head -c {bytes} /dev/zero")}))
    };
    let oldest = print(200_000);
    (0..12).for_each(|_| drop(print(200_000)));
    assert_includes(&print(900_000)["stdout"], &json!({"first_offset": 0, "size_bytes": 900_000}));
    let shown = run(&mut daemon.cli(&["sandboxes", "output", text(&sandbox["id"]), text(&oldest["id"])]));
    assert_mentions(&shown.stderr, &["first 200000 bytes", "no longer kept"]);

    let flood = daemon.background(&sandbox, "bash", "echo; read; head -c 40000000 /dev/zero");
    let mut follower = daemon.read(&sandbox, &format!("{flood}/stdout?follow=true"));
    daemon.tell(&sandbox, &format!("{flood}/stdin?close=true"), json!({}));
    assert_eq!(daemon.look(&sandbox, &format!("{flood}?wait=3"))["state"], "running");
    assert_eq!(std::io::copy(&mut follower, &mut std::io::sink()).unwrap(), 40_000_001);
}

#[test]
fn two_who_attach_both_get_their_input_through() {
    let daemon = Daemon::start();
    let sandbox = daemon.create(json!({"command": ["cat"]}));
    let mut visitors =
        [(); 2].map(|()| spawn(&mut daemon.cli(&["sandboxes", "attach", text(&sandbox["id"])])));
    let mut expected = String::new();
    for (turn, line) in
        ["first\n", "the second, which is longer\n", "third\n", "fourth\n"].into_iter().enumerate()
    {
        visitors[turn % 2].stdin.as_ref().unwrap().write_all(line.as_bytes()).unwrap();
        expected += line;
        eventually("it has arrived", || {
            daemon.look(&sandbox, "/commands/main")["stdout"]["size_bytes"] == expected.len()
        });
    }
    assert_eq!(daemon.until_output(&sandbox, "/commands/main", "fourth"), expected);
    for visitor in &mut visitors {
        drop(visitor.stdin.take());
        visitor.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    }
    assert_eq!(visitors.map(|visitor| finish(visitor).code), [Some(0); 2]);

    let broken = daemon.create(json!({"command": ["no-such-program"]}));
    daemon.look(&broken, "/commands/main?wait=290");
    assert_eq!(run(&mut daemon.cli(&["sandboxes", "attach", text(&broken["id"])])).code, Some(127));
}

#[test]
fn a_sandbox_that_waits_for_another_holds_no_tenant_up_and_goes_with_an_sdk_that_gave_up() {
    let mut daemon = Daemon::with("capacity.memory_mib = 2304");
    let holder = daemon.create(json!({}));
    daemon.exec(&holder, "mkdir out; touch out/secret; chmod 0 out/secret");
    let (_, unreadable) = Daemon::refused(daemon.at(Method::GET, &holder, "/files/archive?path=out"));
    assert_mentions(text(&unreadable["detail"]), &["out/secret", "denied"]);

    daemon.key = daemon.install.create_key("--tenant large");
    let large = daemon.call(Method::POST, "/v1/sandboxes?wait=0", json!({"resources": {"memory_mib": 2048}}));
    let impatient = daemon.http.post(format!("{}/sandboxes", daemon.url)).header("x-api-key", &daemon.key);
    assert!(impatient.json(&json!({})).timeout(Duration::from_secs(2)).send().unwrap_err().is_timeout());
    let listed = || daemon.call(Method::GET, "/v1/sandboxes", json!({}))["items"].clone();
    // Well before the adapter's own wait would be over.
    assert!((0..300).any(|_| {
        std::thread::sleep(Duration::from_millis(100));
        listed().as_array().unwrap().len() == 1
    }));
    assert_includes(&listed(), &json!([{"id": large["id"], "state": "queued"}]));

    daemon.key = daemon.install.create_key("--tenant small");
    assert_eq!(stdout(&daemon.sh("echo through")), "through\n");
}
