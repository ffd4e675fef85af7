//! Names, digests, shared layers and collection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::Signal;

use super::{daemon, gated, names, pull, remove, restart};
use crate::fixture::*;

fn prune(daemon: &Daemon) -> Value {
    daemon.call(Method::POST, "/v1/images/prune", json!({}))
}

#[test]
fn a_layer_is_fetched_once_and_kept_until_its_last_image_goes() {
    let (registry, daemon) = (Registry::start(), daemon(""));
    let tasks = [(); 4].map(|()| daemon.submit(json!({"image": registry.of("plain")})));
    tasks.iter().for_each(|task| assert_eq!(stdout(&daemon.wait(task)), "1000\n/\n"));
    imported(&pull(&daemon, registry.of("busybox")));
    assert_eq!((registry.served(&registry.layer("plain", 0)), daemon.install.depot_counts()), (1, [2, 4, 0]));

    remove(&daemon, &registry.of("busybox"));
    assert_eq!(daemon.install.depot_counts(), [1, 1, 0]);
    daemon.until_no_sandbox_is_left();
    assert_eq!(prune(&daemon)["removed"][0]["name"], registry.of("plain"));
    eventually("it is collected", || prune(&daemon).is_object() && daemon.install.depot_counts() == [0; 3]);
}

#[test]
fn an_image_stays_while_a_task_runs_on_it_or_waits_for_it() {
    let (registry, mut daemon) = (Registry::start(), daemon("quotas.running_tasks = 1"));
    for name in ["plain", "busybox"] {
        imported(&daemon.import(json!({"reference": registry.of(name), "name": name})));
    }
    let running = daemon
        .begin(json!({"image": "plain", "command": "echo; read -r _; ls /bin/zcat", "stdin_open": true}));
    remove(&daemon, "plain");
    daemon.install.manage("images prune");
    daemon.post(&running, "/stdin", "\n");
    assert_eq!(stdout(&daemon.wait(&running)), "\n/bin/zcat\n");

    daemon.begin(json!({"command": "echo; sleep 300"}));
    let waiting = daemon.submit(json!({"image": "busybox", "command": "cat /odd/linked"}));
    remove(&daemon, "busybox");
    daemon.stop(Signal::SIGINT);
    daemon.install.manage("images prune");
    assert_eq!(daemon.install.depot_counts(), [1, 4, 0]);
    daemon.start_again();
    assert_eq!(stdout(&daemon.wait(&waiting)), "one\n");
    eventually("it is collected", || prune(&daemon).is_object() && daemon.install.depot_counts() == [0; 3]);
}

#[test]
fn a_task_keeps_the_digest_of_its_admission_and_holds_up_no_other_while_it_imports() {
    let (registry, mut daemon) = (Registry::writable(), daemon("quotas.running_tasks = 1"));
    let (is_slow, pinned) = (Arc::new(AtomicBool::new(true)), registry.digest("plain"));
    let slow = Arc::clone(&is_slow);
    let front =
        Front::start(
            &registry,
            move |_| if slow.load(Relaxed) { Reply::Stall(600_000) } else { Reply::Forward },
        );
    let task = daemon.submit(json!({"image": front.of("plain")}));
    assert_eq!(json!([task["state"], task["isolation"]["image_digest"]]), json!(["queued", pinned]));
    eventually("it shows its progress", || {
        daemon.get(&task, "").json::<Value>().unwrap()["importing"]["fetched_bytes"].as_u64() > Some(0)
    });
    stdout(&daemon.sh("true"));

    registry.push(&format!("oci:{}:rooted", sample("layout").display()), "plain");
    is_slow.store(false, Relaxed);
    restart(&mut daemon, "");
    let task = daemon.wait(&task);
    assert_eq!((stdout(&task), &task["importing"]), ("1000\n/\n", &Value::Null));

    // The name stays where it is until somebody imports it again.
    let again = || stdout(&daemon.run(json!({"image": front.of("plain")}))).to_owned();
    assert_eq!(again(), "1000\n/\n");
    imported(&pull(&daemon, front.of("plain")));
    assert_eq!(again(), "1000\n/root/app\n");
    assert_eq!(prune(&daemon)["removed"], json!([]));
    assert_eq!(names(&daemon, ""), ["base".into(), front.of("plain")]);
}

#[test]
fn a_pool_can_keep_an_imported_image_warm() {
    let registry = Registry::start();
    let install = Install::with_own_catalog("pools = [{ image = 'tool', min = 1, max = 1 }]");
    install.manage(&format!("images import {} --name tool", registry.of("rooted")));
    let daemon = Daemon::on(install);
    let task = daemon.run(json!({"image": "tool", "command": "touch a ~/a; id -u"}));
    assert_eq!((stdout(&task), text(&task["isolation"]["start"])), ("1000\n", "pool"));

    daemon.install.manage(&format!("images import {} --name tool", registry.of("busybox")));
    daemon.until_pool(json!({"state": "full", "image_digest": registry.digest("busybox")}));
    eventually("the old one is collected", || {
        daemon.install.manage("images prune");
        entries(&daemon.install.path("assets/images/roots")).len() == 2
    });
}

#[test]
fn a_slow_pull_does_not_undo_a_later_import() {
    let (registry, daemon) = (Registry::writable(), daemon(""));
    let (front, gate) = gated(&registry, "plain");
    let task = daemon.submit(json!({"image": front.of("plain")}));
    registry.push(&format!("oci:{}:static", sample("layout").display()), "plain");
    let newer = pull(&daemon, front.of("plain"));
    drop(gate);
    assert_eq!(stdout(&daemon.wait(&task)), "1000\n/\n");
    assert_eq!(
        &daemon.call(Method::GET, &format!("/v1/images/{}", front.of("plain")), json!({})),
        imported(&newer)
    );
}

#[test]
fn a_name_with_a_digest_finds_the_image_that_is_here() {
    sealed(|world| {
        let (registry, daemon) = (Registry::start(), daemon(&world.config("")));
        imported(&daemon.import(json!({"reference": registry.of("plain"), "name": "app:v1"})));
        daemon.install.manage(&format!("images import --name tool {}", registry.of("rooted")));
        for (name, repository) in [("app", "plain"), ("app:v1", "plain"), ("tool", "rooted")] {
            stdout(&daemon.run(json!({"image": format!("{name}@{}", registry.digest(repository))})));
        }
        assert_eq!(world.seen("dns"), [""; 0]);
    });
}
