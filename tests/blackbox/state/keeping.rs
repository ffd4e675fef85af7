//! For how long things are kept, and their backup.

use crate::fixture::*;

fn listed(daemon: &Daemon) -> Vec<Value> {
    let page = daemon.call(Method::GET, "/v1/tasks", json!({}));
    page["items"].as_array().unwrap().iter().map(|task| task["id"].clone()).collect()
}

#[test]
fn the_oldest_tasks_and_audit_entries_are_forgotten_by_bytes_and_by_age() {
    let mut daemon = Daemon::with("drain_seconds = 0");
    daemon.key = daemon.install.create_key("--tenant acme --role operator");
    let running = daemon.begin(json!({"command": "echo; sleep 3000"}));
    let write = |daemon: &Daemon, kib: u32| daemon.sh(&format!("head -c {kib}K /dev/zero"))["id"].clone();
    let [_, _, third] = [(); 3].map(|()| write(&daemon, 600));
    daemon.restart_with("drain_seconds = 0\nretention.tasks_mib = 1");
    // None goes before its caller has had a minute.
    assert_eq!(listed(&daemon).len(), 4);
    eventually("two have gone", || listed(&daemon).len() < 4);
    assert_eq!(listed(&daemon), [third, running["id"].clone()]);

    let fresh = write(&daemon, 1);
    daemon.restart_with("retention = { task_seconds = 50, audit_seconds = 60 }");
    eventually("the third has gone", || listed(&daemon).len() < 3);

    assert_eq!(listed(&daemon), [fresh, running["id"].clone()]);
    assert_eq!(entries(&daemon.install.state_dir().join("tasks")).len(), 2);
    assert!(daemon.call(Method::GET, "/v1/tenants/acme", json!({}))["stored_bytes"].as_u64() < Some(20_000));
    assert_eq!(daemon.call(Method::GET, "/v1/tenants/acme/usage", json!({}))["tasks"], 4);

    let oldest = || daemon.call(Method::GET, "/v1/audit?oldest_first=true", json!({}))["items"][0].clone();
    eventually("the log has lost its first entries", || oldest()["number"] != 1);
    assert_mentions(&daemon.install.manage("audit list"), &["audit.pruned"]);
    daemon.install.manage("audit verify");
}

#[test]
fn a_backup_of_a_busy_daemon_is_a_state_dir_in_which_nothing_runs_again() {
    let daemon = Daemon::with("capacity.cpus = 1");
    let done = daemon.run(json!({"command": "echo said; echo made >out", "artifacts": ["out"]}));
    let half_deleted = daemon.sh("echo gone");
    std::fs::remove_dir_all(daemon.install.state_dir().join("tasks").join(text(&half_deleted["id"])))
        .unwrap();
    let upload = daemon.upload(std::fs::read(sample("oci.tar")).unwrap());
    imported(&daemon.import(json!({"name": "app", "upload": upload["id"]})));
    let running = daemon.begin(json!({"command": "echo; cat", "stdin_open": true, "retries": 3}));
    let queued = daemon.submit(json!({"command": "echo $A", "env": {"A": "hunter2"}}));

    let restored = Install::with_own_snapshots("");
    let back_up = || run(daemon.install.embercell(&["backup"]).arg(restored.state_dir()));
    assert_mentions(&back_up().stderr, &["already exists"]);
    std::fs::remove_dir(restored.state_dir()).unwrap();
    assert_mentions(
        &back_up().stderr,
        &["1 finished tasks, 0 sandboxes, 0 snapshots, 1 uploads and 1 images"],
    );
    assert_eq!(restored.files_containing("hunter2"), "");
    assert!(!restored.state_dir().join("receipts.key").exists());
    daemon.post(&running, "/stdin?close=true", "");
    assert_eq!(stdout(&daemon.wait(&queued)), "hunter2\n");

    let mut copy = Daemon::on(restored);
    copy.key.clone_from(&daemon.key);
    for part in ["", "/stdout", "/artifacts/out", "/receipt"] {
        assert_eq!(copy.bytes(&done, part), daemon.bytes(&done, part));
    }
    for task in [&running, &queued] {
        assert_includes(&copy.current(task), &json!({"state": "error", "error": {"code": "not_in_backup"}}));
        assert_eq!(Daemon::refused(copy.on_task(Method::GET, task, "/receipt")).0, 404);
    }
    assert_mentions(&copy.log(), &["the key that signed the stored receipts is missing"]);
    let new_key = copy.call(Method::GET, "/v1/receipt-keys", json!({}))["items"][0]["id"].clone();
    assert_mentions(&copy.install.manage("audit export --action server.started"), &[text(&new_key)]);
    assert_eq!(Daemon::refused(copy.on_task(Method::GET, &half_deleted, "")).0, 404);
    let task = copy
        .run(json!({"image": "app", "command": "cat /odd/linked; sha256sum", "stdin_upload": upload["id"]}));
    assert_eq!(stdout(&task), format!("one\n{}  -\n", text(&upload["sha256"])));
}
