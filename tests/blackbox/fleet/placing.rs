//! Which node gets a task, and what holds across all of them.

use super::most_at_once;
use crate::fixture::*;

#[test]
fn a_task_goes_where_its_tier_is_proved_and_there_is_room_and_a_warm_pool() {
    with_fleet(|fleet| {
        let small = "capacity = { cpus = 1, pool_memory_mib = 0 }";
        let tiers = "tiers = { untrusted.runtime = 'gvisor', standard.runtime = 'disabled' }";
        let (cold, warm) = (fleet.node("cold", small), fleet.node("warm", tiers));
        let ran_on = |node: &Daemon, request: Value| {
            let task = node.run(request);
            stdout(&task);
            (task["node"] == warm.node_id(), task["isolation"]["start"] == "pool")
        };
        let until_warm = || {
            warm.until_pool_is_full();
            fleet.until_reported(&warm, "warm <> ''");
        };

        // The warm node is first only for a moment, and a busy machine may make it miss that.
        let mut tries = (0..5).map(|_| (until_warm(), ran_on(&cold, json!({"command": "true"}))).1);
        assert!(tries.any(|outcome| outcome == (true, true)));
        until_warm();
        fleet.sql("CREATE TABLE detours AS SELECT id FROM places WHERE false");
        fleet.sql("CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO detours VALUES (NEW.id); RETURN NEW; END'");
        fleet.sql("CREATE TRIGGER note AFTER INSERT ON places FOR EACH ROW WHEN (NEW.node IS NULL) EXECUTE FUNCTION note()");
        assert_eq!(ran_on(&warm, json!({"command": "true"})), (true, true));
        assert_eq!(fleet.sql("SELECT COUNT(*) FROM detours"), "0");

        assert!(ran_on(&cold, json!({"command": "true", "resources": {"cpus": 2}})).0);
        let key = cold.install.create_key("--tenant acme --owner ci --tier-floor trusted");
        let asking = |tier| {
            cold.http
                .post(format!("{}/v1/tasks?wait=200", cold.url))
                .bearer_auth(&key)
                .json(&json!({"command": "true", "tier": tier}))
        };
        let trusted: Value = Daemon::ok(asking("trusted")).json().unwrap();
        assert_includes(
            &trusted,
            &json!({"state": "succeeded", "node": warm.node_id(), "isolation": {"tier": "trusted"}}),
        );
        assert_eq!(Daemon::refused(asking("standard")).1["code"], "tier_disabled");

        draining_lets_work_finish(&cold, &warm);
    });
}

fn draining_lets_work_finish(cold: &Daemon, warm: &Daemon) {
    warm.until_pool_is_full();
    let task = warm.begin(json!({"command": "echo; cat", "stdin_open": true}));
    let operator = cold.install.create_key("--tenant ops --role operator");
    let nodes = |words: &[&str]| {
        run(cold
            .cli(&[&["nodes"], words].concat())
            .env_remove("EMBERCELL_CONFIG")
            .env("EMBERCELL_KEY", &operator))
    };
    assert_mentions(&nodes(&["drain", "warm", "--wait", "1"]).stderr, &["still has 1"]);
    assert_mentions(&nodes(&[]).stdout, &["draining", "untrusted:gvisor"]);
    let metrics = Daemon::ok(cold.http.get(format!("{}/metrics", cold.url)).bearer_auth(&operator));
    assert_mentions(
        &metrics.text().unwrap(),
        &["embercell_fleet_nodes{state=\"draining\"} 1", "embercell_fleet_queued 0"],
    );
    assert_eq!(warm.run(json!({"command": "true"}))["node"], cold.node_id());
    eventually("it tells its balancer", || {
        warm.http.get(format!("{}/readyz", warm.url)).send().unwrap().status() == 503
    });
    cold.post(&task, "/stdin?close=true", "");
    assert_mentions(&nodes(&["drain", "warm", "--wait", "200"]).stdout, &["drained"]);
    stdout(&cold.wait(&task));
    assert_mentions(&nodes(&["remove", "warm"]).stderr, &["is down"]);
    assert_mentions(&nodes(&["drain", "nobody"]).stderr, &["no node"]);
    assert_eq!(cold.refusal(Method::POST, &format!("/v1/nodes/{}/resume", warm.node_id()), json!({})).0, 403);
    assert_eq!(cold.refusal(Method::GET, "/v1/nodes", json!({})).0, 403);

    let mut page = cold.install.program("node");
    page.arg(checkout("tests/fleet/status_page.cjs")).arg(&cold.url).arg(checkout("target/screenshots"));
    page.env("NODE_PATH", tool("playwright-1.64.1/node_modules"));
    assert_eq!(
        run(page.env("MONITOR_KEY", cold.install.create_key("--tenant ops --role monitor"))).code,
        Some(0)
    );
}

#[test]
fn quotas_and_turns_hold_across_nodes() {
    with_fleet(|fleet| {
        let nodes = ["a", "b"].map(|name| fleet.node(name, "capacity.cpus = 2"));
        let set_quotas = |quotas: &str| {
            nodes[0]
                .install
                .manage(&format!("tenants update acme --quota {}", quotas.replace(' ', " --quota ")))
        };
        set_quotas("running_tasks=2");
        let sandbox = nodes[0].create(json!({}));
        let tasks = Vec::from_iter((0..6).map(|number| nodes[number % 2].submit(visiting("limited", 300))));
        tasks.iter().for_each(|task| _ = stdout(&nodes[1].wait(task)));
        assert_eq!(most_at_once(&fleet.visits()), 1);

        set_quotas("running_tasks=1 queued_tasks=2");
        let waiting = nodes[1].call(Method::POST, "/v1/sandboxes?wait=1", json!({}));
        assert_eq!(waiting["state"], "queued");
        let large = nodes[0].submit(json!({"command": "true", "resources": {"cpus": 2}}));
        for node in &nodes {
            assert_eq!(
                node.refusal(Method::POST, "/v1/tasks", json!({"command": "true"})),
                (429, "over_quota".into())
            );
        }
        set_quotas("cpus=1");
        assert_mentions(text(&nodes[0].wait(&large)["error"]["message"]), &["beyond its tenant's quotas"]);
        nodes[1].tell(&sandbox, "/stop", json!({}));
        nodes[0].until_state(&waiting, "running");
        nodes[0].tell(&waiting, "/stop", json!({}));

        set_quotas("running_tasks=99 cpus=99 queued_tasks=99");
        a_flood_costs_another_tenant_one_free_slot(&nodes);

        set_quotas("stored_mib=2");
        nodes[0].upload(vec![0; 1200 << 10]);
        assert_eq!(
            Daemon::refused(nodes[1].request(Method::POST, "/v1/uploads").body(vec![0; 1200 << 10])).0,
            429
        );
        set_quotas("requests_per_second=1");
        let (began, status) = (std::time::Instant::now(), |node: &Daemon| {
            node.request(Method::GET, "/v1/status").send().unwrap().status()
        });
        let passed = nodes.iter().cycle().take(8).filter(|node| status(node) == 200).count();
        assert!((1..=1 + began.elapsed().as_secs()).contains(&(passed as u64)), "{passed}");
    });
}

fn a_flood_costs_another_tenant_one_free_slot(nodes: &[Daemon; 2]) {
    let flood =
        Vec::from_iter((0..20).map(|number| {
            nodes[number % 2].submit(json!({"command": "sleep 999", "labels": {"flood": "1"}}))
        }));
    eventually("the fleet is full", || nodes[0].list("/v1/tasks?state=running").len() == 4);
    let key = nodes[0].install.create_key("--tenant other");
    let other = |method, path: &str| {
        nodes[1].http.request(method, format!("{}/v1/tasks{path}", nodes[1].url)).bearer_auth(&key)
    };
    let newcomer: Value =
        Daemon::ok(other(Method::POST, "").json(&json!({"command": "true"}))).json().unwrap();
    nodes[0].post(&flood[0], "/cancel", "");
    let newcomer: Value =
        Daemon::ok(other(Method::GET, &format!("/{}?wait=100", text(&newcomer["id"])))).json().unwrap();
    stdout(&newcomer);
    nodes[1].call(Method::POST, "/v1/tasks/cancel?label=flood=1", json!({}));
    flood.iter().for_each(|task| assert_eq!(nodes[0].wait(task)["state"], "cancelled"));
}

#[test]
fn a_node_pauses_between_claims_that_get_nothing() {
    with_fleet(|fleet| {
        let node = fleet.node("a", "capacity = { cpus = 1, pool_memory_mib = 0 }");
        let blocker = node.begin(json!({"command": "echo; cat", "stdin_open": true}));
        let queued = node.submit(json!({"command": "true"}));
        // Each claim is counted, and gets nothing, as if another node had just taken the task.
        fleet.sql(
            "CREATE TABLE claims (at TIMESTAMPTZ);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
              AS 'BEGIN INSERT INTO claims VALUES (clock_timestamp()); RETURN NULL; END';
            CREATE TRIGGER note BEFORE UPDATE ON holdings FOR EACH ROW WHEN (NEW.seats > OLD.seats) EXECUTE FUNCTION note()",
        );
        node.post(&blocker, "/stdin?close=true", "");
        eventually("it has tried many times", || fleet.sql("SELECT COUNT(*) >= 200 FROM claims") == "t");
        fleet.sql("DROP TRIGGER note ON holdings");
        stdout(&node.wait(&queued));

        // A slow host makes the gaps only longer.
        let hasty = "SELECT COUNT(*) FROM (SELECT at - lag(at) OVER (ORDER BY at) AS gap FROM claims) AS gaps WHERE gap < '5 ms'";
        let hasty: u32 = fleet.sql(hasty).parse().unwrap();
        assert!(hasty < 10, "{hasty} claims came right after another");
    });
}
