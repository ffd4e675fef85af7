//! A task that one node takes in and another runs.

use std::fs;
use std::io::Read;

use super::drained_node;
use crate::fixture::*;

#[test]
fn any_node_takes_any_request_about_a_task() {
    with_fleet(|fleet| {
        let (worker, front) = (fleet.node("worker", ""), drained_node(fleet, "front", ""));
        files_go_in_and_out_through_the_bucket(fleet, &front, &worker);
        live_output_and_input_are_relayed(&front, &worker);
        a_cancel_reaches_a_running_task_and_a_queued_one(&front, &worker);

        let once =
            |node: &Daemon| node.request(Method::POST, "/v1/tasks?wait=200").header("idempotency-key", "k");
        let twins = [&front, &worker]
            .map(|node| Daemon::ok(once(node).body(r#"{"command": "echo once"}"#)).json::<Value>().unwrap());
        assert_eq!((&twins[0]["id"], stdout(&twins[1])), (&twins[1]["id"], "once\n"));
        assert_eq!(front.list("/v1/tasks?label=a=%00").len(), 0);
        assert_eq!(
            fleet.sql("SELECT seats, cpus, memory_mib, waiting, input_bytes FROM holdings"),
            "0|0|0|0|0"
        );
    });
}

fn files_go_in_and_out_through_the_bucket(fleet: &Fleet, front: &Daemon, worker: &Daemon) {
    // Larger than one part of an object.
    let big = numbered_bytes(17 << 20);
    let upload = front.upload(big.clone());
    front.install.manage("nodes drain worker");
    let task = front.submit(json!({
        "command": "cat big; cat small - >out; echo $WORD >&2; cp big copy", "env": {"WORD": "hunter2"}, "stdin": "input",
        "files": [{"path": "small", "content": "small "}, {"path": "big", "upload": upload["id"]}],
        "artifacts": ["out", "copy"], "labels": {"kind": "files"},
    }));
    Daemon::ok(worker.request(Method::DELETE, &format!("/v1/uploads/{}", text(&upload["id"]))));
    assert_eq!((fleet.objects("inputs/").len(), fleet.objects("uploads/").len()), (3, 1));
    front.install.manage("nodes resume worker");

    let task = front.wait(&task);
    assert_includes(
        &task,
        &json!({"state": "succeeded", "node": worker.node_id(), "stderr": {"preview": "hunter2\n"}}),
    );
    assert!(front.bytes(&task, "/stdout") == big && front.bytes(&task, "/artifacts/copy") == big);
    assert_eq!(front.bytes(&task, "/stdout?offset=17825790"), big[17825790..]);
    assert_eq!(front.bytes(&task, "/stderr"), b"hunter2\n");
    assert_eq!(front.bytes(&task, "/artifacts/out"), b"small input");
    assert_eq!(front.list("/v1/tasks?label=kind=files")[0]["id"], task["id"]);

    let (receipt, keys): (Value, _) =
        (front.get(&task, "/receipt").json().unwrap(), front.list("/v1/receipt-keys"));
    assert!(keys.len() == 2 && keys.iter().any(|key| key["id"] == receipt["signatures"][0]["keyid"]));
    fs::write(front.install.path("receipt"), receipt.to_string()).unwrap();
    for order in [[0, 1], [1, 0]] {
        fs::write(
            front.install.path("keys"),
            order.map(|index| text(&keys[index]["public_key_pem"])).concat(),
        )
        .unwrap();
        front.install.manage("verify receipt --key keys");
    }
    eventually("its inputs are erased", || fleet.objects("inputs/").is_empty());
    assert_eq!(front.install.files_containing("hunter2"), "");
    Daemon::ok(front.on_task(Method::DELETE, &task, ""));
    assert_eq!(fleet.objects("tasks/"), [""; 0]);
    assert_eq!(Daemon::refused(worker.on_task(Method::GET, &task, "")).0, 404);
}

fn live_output_and_input_are_relayed(front: &Daemon, worker: &Daemon) {
    let task =
        front.submit(json!({"command": "cat; printf '\\377'", "stdin": "first\n", "stdin_open": true}));
    let (mut output, events) = (front.get(&task, "/stdout?follow=true"), front.get(&task, "/events"));
    assert_eq!(first_line(&mut output), "first\n");
    assert_includes(
        &front.current(&task),
        &json!({"state": "running", "node": worker.node_id(), "stdout": {"size_bytes": 6}}),
    );
    // Beyond what a record's preview has.
    let (sent, mut echoed) = (numbered_bytes(600_000), vec![0; 600_000]);
    assert_eq!(front.post(&task, "/stdin", sent.clone())["size_bytes"], 600_006);
    output.read_exact(&mut echoed).unwrap();
    assert!(echoed == sent);
    front.post(&task, "/stdin?close=true", "");
    echoed.clear();
    output.read_to_end(&mut echoed).unwrap();
    assert_eq!(echoed, b"\xff");
    assert_mentions(&events.text().unwrap(), &["first", "event: done", "succeeded"]);
}

fn a_cancel_reaches_a_running_task_and_a_queued_one(front: &Daemon, worker: &Daemon) {
    let running = front.begin(json!({"command": "echo; sleep 999"}));
    assert_eq!(front.post(&running, "/cancel?wait=200", "")["state"], "cancelled");
    front.install.manage("nodes drain worker");
    let queued = front.submit(json!({"command": "true", "env": {"A": "b"}, "stdin": "x"}));
    assert_eq!(worker.status()["tasks"]["queued"], 1);
    assert_eq!(worker.post(&queued, "/cancel?wait=200", "")["state"], "cancelled");
    front.get(&queued, "/receipt");
    front.install.manage("nodes resume worker");
}
