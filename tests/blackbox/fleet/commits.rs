//! Commits whose replies never arrive.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;

use crate::fixture::*;

#[derive(Default)]
struct Faults {
    /// The next transaction that has this text loses the reply to its commit.
    target: Mutex<Option<&'static str>>,
    /// Whether that commit is held back as well.
    will_hold: AtomicBool,
    /// Meanwhile no request reaches the database.
    is_holding: AtomicBool,
}

fn relay(client: &TcpStream, faults: &Faults) -> std::io::Result<()> {
    let (server, is_doomed) = (TcpStream::connect((HUB, 5432))?, AtomicBool::new(false));
    let pump = |mut from: &TcpStream, mut to: &TcpStream, passes: &mut dyn FnMut(&str) -> bool| {
        let mut bytes = vec![0; 64 << 10];
        to.set_nodelay(true).unwrap();
        while let Ok(length @ 1..) = from.read(&mut bytes)
            && passes(&String::from_utf8_lossy(&bytes[..length]))
            && to.write_all(&bytes[..length]).is_ok()
        {}
        [from, to].iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pump(&server, client, &mut |reply| !(is_doomed.load(SeqCst) && reply.contains("COMMIT")))
        });
        pump(client, &server, &mut |request| {
            let target = faults.target.lock().unwrap().take_if(|text| request.contains(*text));
            is_doomed.fetch_or(target.is_some(), SeqCst);
            if is_doomed.load(SeqCst) && request.contains("COMMIT") {
                faults.is_holding.store(faults.will_hold.load(SeqCst), SeqCst);
            }
            eventually("requests may pass", || !faults.is_holding.load(SeqCst));
            true
        });
    });
    Ok(())
}

fn node_behind_relay(fleet: &Fleet) -> (Daemon, Arc<Faults>) {
    let (listener, faults) = (TcpListener::bind((HUB, 5433)).unwrap(), Arc::<Faults>::default());
    let shared = Arc::clone(&faults);
    std::thread::spawn(move || {
        // PostgreSQL would wait for a connection that has not yet greeted it.
        for client in listener.incoming().flatten().filter(|_| !shared.is_holding.load(SeqCst)) {
            let faults = Arc::clone(&shared);
            std::thread::spawn(move || relay(&client, &faults));
        }
    });
    let url = DATABASE_URL.replace(HUB, &format!("{HUB}:5433"));
    (fleet.node("a", &format!("capacity.pool_memory_mib = 0\ndatabase_url = '{url}'")), faults)
}

#[test]
fn a_commit_whose_reply_is_lost_counts_once_and_holds_nothing_up() {
    with_fleet(|fleet| {
        let (node, faults) = node_behind_relay(fleet);
        let losing = |text, call: &dyn Fn() -> Value| {
            *faults.target.lock().unwrap() = Some(text);
            let answer = call();
            assert_eq!(*faults.target.lock().unwrap(), None);
            answer
        };

        let sandbox =
            losing("sandbox.admitted", &|| node.create(json!({"files": [{"path": "f", "content": "x"}]})));
        assert_eq!(stdout(&node.tell(&sandbox, "/commands", json!({"command": "cat f"}))), "x");
        assert_eq!(losing("sandbox.ended", &|| node.tell(&sandbox, "/stop", json!({})))["state"], "stopped");
        Daemon::ok(node.at(Method::DELETE, &sandbox, ""));
        assert_eq!(stdout(&losing("\"succeeded\"", &|| node.run(json!({"command": "echo once"})))), "once\n");
        assert_eq!(fleet.sql("SELECT COUNT(*) FROM audit WHERE action = 'sandbox.ended'"), "1");
        assert_eq!(
            fleet.sql("SELECT SUM(tasks), (SELECT SUM(seats + waiting) FROM holdings) FROM usage"),
            "1|0"
        );
    });
}

#[test]
fn a_commit_that_a_crash_lost_is_not_mistaken_for_a_later_one_with_its_transaction_id() {
    with_fleet(|fleet| {
        let (node, faults) = node_behind_relay(fleet);
        // PostgreSQL gives an id out again if none of its transaction's log was written, which happens by pages.
        for _ in 0..3 {
            faults.will_hold.store(true, SeqCst);
            *faults.target.lock().unwrap() = Some("task.admitted");
            std::thread::scope(|scope| {
                scope.spawn(|| assert_eq!(stdout(&node.run(json!({"command": "echo once"}))), "once\n"));
                eventually("the commit is held back", || faults.is_holding.load(SeqCst));
                fleet.stop_postgres(Signal::SIGQUIT);
                fleet.start_postgres_again();
                fleet.sql("DO 'BEGIN FOR i IN 1..100 LOOP PERFORM txid_current(); COMMIT; END LOOP; END'");
                faults.is_holding.store(false, SeqCst);
            });
        }
        assert_eq!(fleet.sql("SELECT COUNT(*), (SELECT SUM(tasks) FROM usage) FROM tasks"), "3|3");
    });
}
