//! Nodes that die, hang or are cut off, and a database or a bucket that goes away.

use nix::sys::signal::Signal;

use super::{drained_node, with_short_lease};
use crate::fixture::*;

/// Each attempt keeps telling the witness its own name, until there is input.
fn beating(retries: u32) -> Value {
    let script = format!("echo; while true; do wget -qO- http://{WITNESS}/$(hostname)/0; sleep 0.1; done");
    json!({"command": script, "egress": {"allow": [WITNESS]}, "retries": retries})
}

#[test]
fn a_node_that_loses_its_lease_stops_its_sandboxes_before_another_takes_over() {
    with_fleet(|fleet| {
        let (mut doomed, survivor) =
            (fleet.node("doomed", &with_short_lease("doomed")), drained_node(fleet, "survivor", ""));
        doomed.expects_errors = true;
        let (rerun, sandbox) =
            (survivor.begin(beating(1)), survivor.create(json!({"env": {"A": "hunter2"}})));
        let [once, fed] = [
            json!({"command": "echo; sleep 999"}),
            json!({"command": "echo; cat", "stdin_open": true, "retries": 1}),
        ]
        .map(|request| survivor.begin(request));
        survivor.install.manage("nodes resume survivor");
        eventually("the first attempt is heard", || !fleet.visits().is_empty());

        // Its sandboxes can still reach the witness.
        doomed.cut_off("tcp dport 5432 drop");
        let first = fleet.visits()[0].name.clone();
        eventually("the second attempt is heard", || {
            fleet.visits().iter().filter(|visit| visit.name != first).count() > 10
        });
        let names = Vec::from_iter(fleet.visits().into_iter().map(|visit| visit.name));
        assert!(names.is_sorted_by_key(|name| *name != first), "{names:?}");
        assert_includes(
            &survivor.current(&rerun),
            &json!({"state": "running", "attempt": 2, "node": survivor.node_id()}),
        );
        for task in [once, fed] {
            assert_includes(
                &survivor.wait(&task),
                &json!({"state": "error", "attempt": 1, "error": {"code": "node_lost"}}),
            );
            survivor.get(&task, "/receipt");
        }
        assert_includes(
            &survivor.look(&sandbox, ""),
            &json!({"state": "error", "error": {"code": "node_lost"}}),
        );
        assert_eq!((doomed.until_exit(), survivor.state_of("doomed").as_str()), (Some(1), "down"));
        assert_mentions(&doomed.log(), &["lost its lease"]);
        assert_eq!(doomed.install.footprint().iter().filter(|found| found.contains("sandboxes")).count(), 0);

        doomed.reconnect();
        doomed.start_again();
        assert_eq!(
            (survivor.state_of("doomed").as_str(), doomed.install.files_containing("hunter2").as_str()),
            ("up", "")
        );
        assert_mentions(&survivor.install.manage("audit export --action node.lost"), &[&doomed.node_id()]);
        survivor.post(&rerun, "/cancel?wait=200", "");

        a_dead_daemons_sandboxes_have_no_network_and_no_say(fleet, &mut doomed, &survivor);
    });
}

fn a_dead_daemons_sandboxes_have_no_network_and_no_say(
    fleet: &Fleet,
    doomed: &mut Daemon,
    survivor: &Daemon,
) {
    survivor.install.manage("nodes drain survivor");
    let before = fleet.visits().len();
    let task = survivor.begin(beating(0));
    eventually("it is heard", || fleet.visits().len() > before);
    doomed.stop(Signal::SIGKILL);
    eventually("its gateway has gone too", || doomed.gateway().is_none());
    let killed = std::time::Instant::now();
    let lost = survivor.wait(&task);
    assert_eq!((text(&lost["error"]["code"]), doomed.sandboxes().len()), ("node_lost", 1));
    assert!(fleet.visits().iter().all(|visit| visit.began.saturating_duration_since(killed).as_secs() < 2));

    doomed.start_again();
    eventually("the sandbox that was left is cleared", || doomed.sandboxes().is_empty());
    assert_eq!(doomed.current(&task), lost);
    doomed.stop(Signal::SIGTERM);
    survivor.install.manage("nodes remove doomed");
    assert_eq!(survivor.state_of("doomed"), "");
}

#[test]
fn a_short_outage_and_a_rolling_upgrade_lose_nothing() {
    with_fleet(|fleet| {
        let (mut worker, front) = (fleet.node("worker", ""), drained_node(fleet, "front", ""));
        let echo = json!({"command": "echo; cat | tee out", "stdin_open": true, "artifacts": ["out"]});
        let ([first, second], sandbox) =
            ([(); 2].map(|()| front.begin(echo.clone())), front.create(json!({})));
        let ends_soon = format!("echo; wget -qO- http://{WITNESS}/held/3000; echo end");
        let during = front.begin(json!({"command": ends_soon, "egress": {"allow": [WITNESS]}}));

        fleet.stop_postgres(Signal::SIGQUIT);
        assert_eq!(
            Daemon::refused(worker.http.get(format!("{}/readyz", worker.url))).1["code"],
            "store_unavailable"
        );
        let late = std::thread::scope(|scope| {
            let late = scope.spawn(|| front.run(json!({"command": "echo late"})));
            eventually("a task ends meanwhile", || worker.log().contains("task ended"));
            fleet.start_postgres_again();
            late.join().unwrap()
        });
        assert_eq!([stdout(&late), stdout(&front.wait(&during))], ["late\n", "\nend\n"]);

        worker.cut_off("tcp dport 8333 reject with tcp reset");
        front.post(&first, "/stdin?close=true", "kept");
        eventually("it has ended", || worker.log().matches("task ended").count() == 3);
        assert_eq!(front.current(&first)["done"], false);
        worker.stop(Signal::SIGTERM);
        worker.reconnect();
        worker.start_again();
        let first = front.wait(&first);
        assert_eq!((stdout(&first), &front.bytes(&first, "/artifacts/out")[..]), ("\nkept", &b"kept"[..]));
        front.get(&first, "/receipt");

        // As a later release would: it adds to the tables, and queues a task that this one must leave alone.
        for table in
            ["tasks", "api_keys", "uploads", "sandboxes", "nodes", "places", "holdings", "usage", "audit"]
        {
            fleet.sql(&format!("ALTER TABLE {table} ADD later BIGINT"));
        }
        let mut output = front.get(&second, "/stdout?follow=true");
        worker.stop(Signal::SIGTERM);
        let [newer, meanwhile] =
            [json!({"command": "true", "resources": {"cpus": 2}}), json!({"command": "true"})]
                .map(|request| front.submit(request));
        fleet.sql(&format!("UPDATE places SET format = 3 WHERE id = '{}'", text(&newer["id"])));
        assert_eq!(front.refusal_at(Method::GET, &sandbox, "/commands", json!({})), "503 node_unavailable");
        worker.install.configure("listen = '192.0.2.99:7070'");
        assert_mentions(&run(&mut worker.install.embercell(&["serve"])).stderr, &["cannot listen"]);
        worker.install.configure("");
        worker.start_again();
        front.post(&second, "/stdin?close=true", "across\n");
        assert_eq!([first_line(&mut output), first_line(&mut output)], ["\n", "across\n"]);
        assert_includes(&front.wait(&second), &json!({"state": "succeeded", "attempt": 1}));
        stdout(&front.tell(&sandbox, "/commands?wait=200", json!({"command": "true"})));
        stdout(&front.wait(&meanwhile));
        assert_eq!(front.current(&newer)["state"], "queued");
    });
}

#[test]
fn a_node_without_its_bucket_leaves_tasks_to_the_others() {
    with_fleet(|fleet| {
        let (worker, front) =
            (fleet.node("worker", &with_short_lease("worker")), drained_node(fleet, "front", ""));
        worker.cut_off("tcp dport 8333 reject with tcp reset");
        // Nor does an image that it cannot fetch hold up those that it has.
        front
            .install
            .manage(&format!("images import {} --name new --env A=b", fleet.root_tarball().display()));
        assert_eq!(stdout(&worker.run(json!({"command": "echo plain"}))), "plain\n");

        let task = front.submit(json!({"command": "cat", "stdin": "input"}));
        let readiness = || worker.http.get(format!("{}/readyz", worker.url)).send().unwrap().status();
        eventually("it tells its balancer", || readiness() == 503);
        front.install.manage("nodes resume front");
        let task = front.wait(&task);
        assert_includes(
            &task,
            &json!({"attempt": 1, "node": front.node_id(), "stdout": {"preview": "input"}}),
        );
        worker.reconnect();
        eventually("it is back", || readiness() == 200);
        front.install.manage("nodes drain front");
        assert_eq!(stdout(&front.run(json!({"image": "new", "command": "echo $A"}))), "b\n");
    });
}
