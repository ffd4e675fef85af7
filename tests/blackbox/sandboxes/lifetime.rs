//! How sandboxes begin, wait and end.

use nix::sys::signal::Signal;

use crate::fixture::*;

#[test]
fn a_sandbox_ends_with_its_lifetime_unless_that_is_extended_and_leaves_only_its_record() {
    let daemon = Daemon::with("capacity.pool_memory_mib = 0\nlimits.ttl_seconds = 5000");
    let sandbox = daemon.create(json!({"ttl_seconds": 600, "env": {"A": "private-value"}}));
    let command = daemon.background(&sandbox, "bash", "echo up; sleep 3000");
    let extended = daemon.tell(&sandbox, "/extend", json!({"ttl_seconds": 5000}));
    assert!(text(&extended["expires_at"]) > text(&sandbox["expires_at"]));
    assert_eq!(
        daemon.refusal_at(Method::POST, &sandbox, "/extend", json!({"ttl_seconds": 5001})),
        "422 invalid_field"
    );

    daemon.tell(&sandbox, "/extend", json!({"ttl_seconds": 1}));
    assert_eq!(daemon.until_state(&sandbox, "expired")["done"], true);
    daemon.until_no_sandbox_is_left();
    assert_includes(
        &daemon.look(&sandbox, &command),
        &json!({"state": "cancelled", "stdout": {"preview": "up\n"}}),
    );
    for (route, body) in
        [("/commands", json!({"command": "true"})), ("/extend", json!({})), ("/ports", json!({"port": 80}))]
    {
        assert_eq!(daemon.refusal_at(Method::POST, &sandbox, route, body), "409 sandbox_ended");
    }
    eventually("its variables are erased", || daemon.install.files_containing("private-value").is_empty());

    let admin = daemon.install.create_key("--tenant acme --role admin");
    let as_admin = |path: &str| {
        Daemon::ok(daemon.http.get(format!("{}{path}", daemon.url)).bearer_auth(&admin))
            .json::<Value>()
            .unwrap()
    };
    let entries = as_admin("/v1/audit?oldest_first=true");
    let of_it = entries["items"].as_array().unwrap().iter().filter(|entry| entry["subject"] == sandbox["id"]);
    assert_eq!(
        Vec::from_iter(of_it.map(|entry| text(&entry["action"]))),
        ["sandbox.admitted", "sandbox.command_started", "sandbox.ended"]
    );
    assert!(as_admin("/v1/tenants/acme/usage")["run_ms"].as_u64() >= Some(1000));
    assert!(as_admin("/v1/tenants/acme")["stored_bytes"].as_u64() > Some(0));
    Daemon::ok(daemon.at(Method::DELETE, &sandbox, ""));
    assert_eq!(daemon.refusal_at(Method::GET, &sandbox, "", json!({})), "404 not_found");
    assert_eq!(as_admin("/v1/tenants/acme")["stored_bytes"], 0);
    assert!(entries_of_homes(&daemon).is_empty());
}

fn entries_of_homes(daemon: &Daemon) -> Vec<std::path::PathBuf> {
    entries(&daemon.install.state_dir().join("long-lived"))
}

#[test]
fn sandboxes_and_tasks_wait_in_one_queue_which_outlasts_a_restart() {
    let mut daemon = Daemon::with("drain_seconds = 0\nquotas = { running_tasks = 1, queued_tasks = 2 }");
    let create = |daemon: &Daemon, request: Value, key: &str| {
        daemon.request(Method::POST, "/v1/sandboxes?wait=0").header("idempotency-key", key).json(&request)
    };
    let first = daemon.create(json!({}));
    let task = daemon.submit(json!({"command": "echo task"}));
    let request = json!({"files": [{"path": "f", "content": "file"}], "labels": {"kind": "second"}});
    let queued = Daemon::ok(create(&daemon, request.clone(), "k"));
    assert_eq!(queued.status(), 202);
    let second: Value = queued.json().unwrap();
    assert_eq!(Daemon::ok(create(&daemon, request, "k")).json::<Value>().unwrap()["id"], second["id"]);
    assert_eq!(Daemon::refused(create(&daemon, json!({}), "k")).1["code"], "idempotency_key_reused");
    assert_eq!(Daemon::refused(create(&daemon, json!({}), "third")).1["quota"], "queued_tasks");

    daemon.stop(Signal::SIGTERM);
    daemon.start_again();
    assert_eq!(
        [daemon.current(&task), daemon.look(&second, "")].map(|one| one["state"].clone()),
        ["queued", "queued"]
    );
    assert_eq!(daemon.tell(&first, "/stop", json!({}))["state"], "stopped");
    assert_eq!(stdout(&daemon.wait(&task)), "task\n");
    assert_eq!(daemon.exec(&second, "cat f"), "file");
    for (query, expected) in [("state=stopped", &first), ("label=kind=second", &second), ("limit=1", &second)]
    {
        assert_includes(
            &daemon.call(Method::GET, &format!("/v1/sandboxes?{query}"), json!({}))["items"],
            &json!([{"id": expected["id"]}]),
        );
    }

    let hopeless = daemon.call(Method::POST, "/v1/sandboxes?wait=290", json!({"ttl_seconds": 1}));
    assert_includes(&hopeless, &json!({"state": "expired", "started_at": null}));
    daemon.tell(&second, "/stop", json!({}));
    let (status, problem) = Daemon::refused(
        daemon
            .request(Method::POST, "/v1/sandboxes?wait=290")
            .json(&json!({"files": [{"path": "/etc/x", "content": ""}]})),
    );
    assert_eq!((status, text(&problem["code"])), (409, "sandbox_not_started"));
}
