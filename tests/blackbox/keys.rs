//! Making, using up and revoking keys, and managing tenants.

use std::io::Read;

use crate::fixture::*;

fn key_json(daemon: &Daemon, flags: &str) -> Value {
    serde_json::from_str(&daemon.install.manage(&format!("keys create --json {flags}"))).unwrap()
}

#[test]
fn revocation_and_expiry_end_open_streams_and_waits_but_not_the_task() {
    let mut daemon = Daemon::start();
    let task = daemon.begin(json!({"command": "echo; cat", "stdin_open": true}));
    let admin = daemon.install.create_key("--tenant acme --role admin");
    for ending in ["over HTTP", "on the host", "by expiry"] {
        let key = key_json(
            &daemon,
            if ending == "by expiry" {
                "--tenant acme --owner ci --ttl-seconds 8"
            } else {
                "--tenant acme --owner ci"
            },
        );
        daemon.key = text(&key["key"]).to_owned();
        let streams = ["/stdout?follow=true", "/events"].map(|rest| daemon.get(&task, rest));
        let wait = daemon.on_task(Method::GET, &task, "?wait=290");
        let wait = std::thread::spawn(|| Daemon::refused(wait).0);
        match ending {
            "over HTTP" => drop(Daemon::ok(
                daemon
                    .http
                    .delete(format!("{}/v1/keys/{}", daemon.url, text(&key["id"])))
                    .bearer_auth(&admin),
            )),
            "on the host" => drop(daemon.install.manage(&format!("keys revoke {}", text(&key["id"])))),
            _ => {}
        }
        assert_eq!(wait.join().unwrap(), 401, "{ending}");
        for mut stream in streams {
            let start = std::time::Instant::now();
            assert!(
                stream.read_to_end(&mut Vec::new()).is_err() && start.elapsed() < DEADLINE / 2,
                "{ending}"
            );
        }
        assert_eq!(daemon.refusal(Method::GET, "/v1/tasks", json!({})).0, 401);
    }
    daemon.key = daemon.install.create_key("--tenant acme --owner ci");
    daemon.post(&task, "/stdin?close=true", "rotated");
    assert_eq!(stdout(&daemon.wait(&task)), "\nrotated");
}

#[test]
fn an_admin_makes_keys_but_none_that_outdoes_their_own() {
    let mut daemon = Daemon::start();
    assert_eq!(daemon.refusal(Method::POST, "/v1/keys", json!({})).0, 403);
    let operator = key_json(&daemon, "--tenant acme --role operator");
    let admin = key_json(&daemon, "--tenant acme --role admin --tier-floor standard --ttl-seconds 3600");
    daemon.key = text(&admin["key"]).to_owned();

    let made = daemon.call(Method::POST, "/v1/keys", json!({"owner": "ann", "tier_floor": "standard"}));
    assert_eq!(
        json!([made["tenant"], made["role"], made["expires_at"]]),
        json!(["acme", "user", admin["expires_at"]])
    );
    for request in [json!({"role": "operator"}), json!({"tenant": "other"}), json!({"tier_floor": "trusted"})]
    {
        assert_eq!(daemon.refusal(Method::POST, "/v1/keys", request).0, 403);
    }
    assert_eq!(daemon.refusal(Method::POST, "/v1/keys", json!({"owner": "a/b"})).0, 422);
    assert_eq!(daemon.refusal(Method::PATCH, "/v1/tenants/acme", json!({"allow_root": true})).0, 403);
    assert_eq!(
        daemon.refusal(Method::DELETE, &format!("/v1/keys/{}", text(&operator["id"])), json!({})).0,
        404
    );

    let list = daemon.call(Method::GET, "/v1/keys", json!({})).to_string();
    assert!(
        list.contains(text(&made["id"])) && !list.contains(text(&operator["id"])) && !list.contains("ember_"),
        "{list}"
    );
}

#[test]
fn an_operator_manages_tenants_and_keys_from_another_machine() {
    let mut daemon = Daemon::start();
    daemon.run(json!({"command": "true"}));
    daemon.key = daemon.install.create_key("--tenant staff --role operator");
    let remote =
        |words: &str| run(daemon.cli(&words.split(' ').collect::<Vec<_>>()).env_remove("EMBERCELL_CONFIG"));

    assert_eq!(
        remote("tenants create lab --quota cpus=2 --quota queued-tasks=5 --max-resources memory_mib=512")
            .code,
        Some(0)
    );
    assert_mentions(&remote("tenants create lab").stderr, &["exists"]);
    assert_mentions(&remote("tenants update lab --quota gpus=1").stderr, &["gpus"]);
    assert_mentions(&remote("tenants update lab --quota cpus=0").stderr, &["quotas.cpus"]);
    assert_eq!(remote("tenants update lab --quota cpus= --allow-root true").code, Some(0));
    let tenant: Value = serde_json::from_str(&remote("tenants show lab --json").stdout).unwrap();
    let settings = json!([
        tenant["allow_root"],
        tenant["quotas"]["cpus"],
        tenant["quotas"]["queued_tasks"],
        tenant["max_resources"]["memory_mib"]
    ]);
    assert_eq!(settings, json!([true, null, 5, 512]));
    assert_mentions(&remote("tenants").stdout, &["acme", "staff", "queued_tasks=5"]);
    assert_eq!(daemon.call(Method::GET, "/v1/tenants?limit=1&cursor=acme", json!({}))["next_cursor"], "lab");

    // A server that is named is the one that is asked, even on the host.
    assert_mentions(
        &run(&mut daemon.cli(&["tenants", "--url", "http://127.0.0.1:1"])).stderr,
        &["cannot reach"],
    );

    let key = remote("keys create --tenant lab --owner ann").stdout;
    assert_mentions(&remote("keys list --tenant lab").stdout, &["ann", "user", "untrusted"]);
    assert_mentions(&remote("tenants delete acme").stderr, &["has tasks"]);
    assert_eq!(remote("tenants delete lab").code, Some(0));
    daemon.key = key.trim().to_owned();
    assert_eq!(daemon.refusal(Method::GET, "/v1/tasks", json!({})).0, 401);
}
