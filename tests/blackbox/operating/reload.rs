use std::collections::BTreeSet;
use std::fs;

use crate::fixture::*;

fn waiting(daemon: &Daemon) -> BTreeSet<String> {
    daemon.waiting_sandboxes().iter().map(Sandbox::hostname).collect()
}

#[test]
fn pools_follow_the_config_and_keep_the_members_that_still_fit() {
    let daemon = Daemon::start();
    let first = waiting(&daemon);
    daemon.reload("pools = [{ min = 2, max = 2 }, { size = 'medium', min = 1, max = 1 }]");
    daemon.until_pool(json!({"state": "full", "ready": 2}));
    eventually("the new pool is full", || daemon.status()["pools"][1]["ready"] == 1);
    assert!(waiting(&daemon).is_superset(&first));
    let task = daemon.run(json!({"command": "true", "resources": {"memory_mib": 1024}}));
    assert_eq!(task["isolation"]["start"], "pool");

    // The limit is part of what a member was started with.
    daemon.reload("limits.processes = 77");
    eventually("the old members are gone", || {
        waiting(&daemon).len() == 1 && waiting(&daemon).is_disjoint(&first)
    });
    assert_eq!(stdout(&daemon.sh("ulimit -u")), "77\n");
    daemon.reload("pools = []");
    eventually("none waits", || waiting(&daemon).is_empty() && daemon.status()["pools"] == json!([]));
}

#[test]
fn capacity_quotas_tiers_and_registries_change_under_running_work() {
    let mut daemon = Daemon::with("capacity.cpus = 1");
    daemon.key = daemon.install.create_key("--tenant acme --role operator --tier-floor trusted");
    let running = daemon.begin(json!({"command": "echo up; cat", "stdin_open": true}));
    let queued = daemon.submit(json!({"command": "true"}));
    assert_eq!(daemon.refusal(Method::POST, "/v1/tasks", json!({"tier": "standard"})).1, "tier_disabled");

    daemon.reload("capacity.cpus = 9\nquotas.running_tasks = 1\nregistries.allow = ['registry.test']");
    assert_eq!(daemon.current(&queued)["state"], "queued");
    assert_eq!(
        daemon.refusal(Method::POST, "/v1/tasks", json!({"image": "127.0.0.1:1/a"})).1,
        "image_not_allowed"
    );
    daemon.reload("capacity.cpus = 9\ntiers.untrusted.runtime = 'gvisor'");
    assert_eq!(daemon.wait(&queued)["state"], "succeeded");
    let sandbox = daemon.create(json!({"tier": "standard"}));

    daemon.reload("");
    for (route, body) in [("/commands", json!({"command": "true"})), ("/extend", json!({}))] {
        assert_eq!(daemon.refusal_at(Method::POST, &sandbox, route, body), "403 tier_disabled");
    }
    daemon.post(&running, "/stdin?close=true", "on");
    assert_eq!(stdout(&daemon.wait(&running)), "up\non");
    let entries = daemon.call(Method::GET, "/v1/audit?action=server.reloaded", json!({}));
    assert_includes(&entries["items"], &json!([{}, {"details": {"tiers": {"standard": "gvisor"}}}, {}]));
}

#[test]
fn a_config_that_is_bad_in_any_part_changes_nothing() {
    let mut daemon = Daemon::start();
    daemon.key = daemon.install.create_key("--tenant acme --role operator");
    daemon.install.put_secret("create token --tenant acme --host api.test", "a-value-0123456789");
    let (gateway, other_key) = (daemon.gateway().unwrap().pid, daemon.install.path("other.key"));
    fs::copy(daemon.install.state_dir().join("receipts.key"), &other_key).unwrap();
    for (bad, named) in [
        ("no_such_key = 1", "no_such_key"),
        ("listen = '127.0.0.1:1'\nhttp.connections = 9", "only a restart can change listen, [http]"),
        ("defaults.image = 'missing'", "[defaults]"),
        ("egress.ca_file = '/missing.pem'", "missing.pem"),
        ("registries.signature_key_files = ['/missing.pub']", "missing.pub"),
        (&format!("secrets_key_file = {other_key:?}"), "secrets_key_file"),
    ] {
        let said = daemon.reload_with(&format!("{bad}\nlimits.timeout_seconds = 700\npools = []"));
        assert_mentions(&said, &["kept the earlier config", named]);
        assert_mentions(text(&daemon.status()["host"]["reload_error"]), &[named]);
        if named.starts_with("missing.") {
            assert_mentions(&run(&mut daemon.install.embercell(&["serve", "--check"])).stderr, &[named]);
        }
    }
    assert_eq!((daemon.gateway().unwrap().pid, &daemon.status()["pools"][0]["ready"]), (gateway, &json!(1)));
    assert_eq!(daemon.run(json!({"command": "true", "timeout_seconds": 800}))["state"], "succeeded");
    daemon.reload("");
    assert_eq!(
        (daemon.gateway().unwrap().pid, &daemon.status()["host"]["reload_error"]),
        (gateway, &Value::Null)
    );
}

#[test]
fn a_new_certificate_is_taken_and_a_broken_one_is_not() {
    let install = Install::new("");
    let [chain, key] = ["chain.pem", "key.pem"].map(|name| install.path(name));
    let issue = || {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        fs::write(&chain, made.cert.pem()).and(fs::write(&key, made.signing_key.serialize_pem())).unwrap();
        made.cert.pem()
    };
    let (first, settings) =
        (issue(), format!("tls = {{ certificate_file = {chain:?}, key_file = {key:?} }}"));
    install.configure(&settings);
    let daemon = Daemon::on(install);
    let is_served = |certificate: &str| {
        fs::write(daemon.install.path("trusted.pem"), certificate).unwrap();
        run(daemon.cli(&["tasks"]).env("SSL_CERT_FILE", daemon.install.path("trusted.pem"))).code == Some(0)
    };
    let second = issue();
    assert!(is_served(&first) && !is_served(&second));
    daemon.reload(&settings);
    assert!(!is_served(&first) && is_served(&second));
    fs::write(&key, "cut short").unwrap();
    assert_mentions(&daemon.reload_with(&settings), &["tls.key_file"]);
    assert!(is_served(&second));
    assert_eq!(run(&mut daemon.install.embercell(&["serve", "--check"])).code, Some(1));
}
