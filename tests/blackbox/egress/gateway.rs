//! The gateway as a process: its confinement, its limits and its death.

use std::fs;

use nix::sys::signal::Signal;

use super::*;

#[test]
fn the_gateway_is_unprivileged_and_confined() {
    let daemon = Daemon::start();
    let gateway = daemon.gateway().unwrap();
    for (name, value) in [
        ("CapEff", "0000000000000000"),
        ("CapPrm", "0000000000000000"),
        ("Seccomp", "2"),
        ("NoNewPrivs", "1"),
        ("Groups", ""),
    ] {
        assert!(gateway.status(name).iter().all(|found| found == value), "{name}");
    }
    assert!(
        gateway
            .status("Uid")
            .iter()
            .chain(&gateway.status("Gid"))
            .all(|ids| ids.split('\t').all(|id| id != "0"))
    );
    assert_eq!((gateway.members.len(), gateway.jail().len()), (1, 0));
    assert_eq!(fs::read(gateway.proc("environ")).unwrap(), b"");
    assert!(gateway.cgroup_number("memory.max", "memory.limit_in_bytes") < 1 << 40);
    let files = entries(&gateway.proc("fd"))
        .into_iter()
        .flat_map(fs::read_link)
        .filter(|target| target.is_absolute());
    assert_eq!(files.collect::<Vec<_>>(), [""; 0].map(std::path::PathBuf::from));
}

#[test]
fn a_gateway_that_dies_or_hangs_is_replaced_and_the_api_never_notices() {
    sealed(|world| {
        // A gateway gets as long to answer as a sandbox does to start.
        let patience = if on_gvisor() { "" } else { "start_timeout_seconds = 40\n" };
        let daemon = Daemon::with(&format!("{patience}{}", world.config("allow = ['ok.test:*']")));
        let program = "address = socket.gethostbyname('ok.test')
for _ in range(2):
    stream = dial(address, 5432)
    say(echo, stream, '{open')
    say(stream.recv, 1)
say(get, address, 80, 'ok.test'); say(get, 'bad.test')";
        let task = daemon.submit(probe(allow(&["ok.test:*"]), program));
        for (round, fate) in [Signal::SIGKILL, Signal::SIGSTOP].into_iter().enumerate() {
            eventually("a connection is open", || {
                String::from_utf8_lossy(&daemon.bytes(&task, "/stdout")).matches("open").count() > round
            });
            signal(daemon.gateway().unwrap().pid, fate);
            assert_eq!(Daemon::ok(daemon.request(Method::GET, "/readyz")).status(), 200);
        }
        let task = daemon.wait(&task);
        assert_eq!(said(&task), "{open refused {open refused hello unknown");
        assert_eq!(
            (&task["egress"]["incomplete"], denied(&task)),
            (&json!(true), vec!["bad.test beyond_ceiling".into()])
        );

        let idle = daemon.gateway().unwrap().pid;
        signal(idle, Signal::SIGKILL);
        eventually("there is a new gateway", || daemon.gateway().is_some_and(|gateway| gateway.pid != idle));
    });
}

#[test]
fn a_dead_daemon_means_no_network() {
    sealed(|world| {
        let mut daemon = world.daemon("allow = ['ok.test:*']");
        let program = "address = socket.gethostbyname('ok.test'); stream = dial(address, 5432); say(echo, stream, '{open')
import time
# Output is on its way when the daemon dies, and the runtime must outlive that.
if os.fork() == 0:
    any(os.write(1, b'.') < 0 for _ in range(10**6))
for _ in range(500):
    socket.socket().connect_ex((address, 81)); time.sleep(0.5)";
        let task = daemon.begin(probe(allow(&["ok.test:5432"]), program));
        eventually("output flows", || daemon.bytes(&task, "/stdout").ends_with(b"."));
        // Even one that does not notice.
        signal(daemon.gateway().unwrap().pid, Signal::SIGSTOP);
        daemon.stop(Signal::SIGKILL);
        world.until_all_are_closed();
        let rejected = || daemon.sandboxes()[0].in_network(|| shell("nft list set ip embercell rejected"));
        eventually("the guest has tried again", || rejected().contains(" . 81 counter"));
        assert_eq!(world.reached(), [format!("{OK}:5432")]);
        daemon.start_again();
        assert_eq!(daemon.post(&task, "/cancel?wait=290", "")["egress"]["incomplete"], true);
    });
}

#[test]
fn connections_are_limited_for_each_sandbox_and_one_that_is_abandoned_frees_its_place() {
    sealed(|world| {
        let daemon = world.daemon("allow_internet = true\n[limits]\negress_connections = 3");
        let program = format!(
            r#"
held = [dial("{OK}", 5432) for _ in range(3)]
print([echo(stream, "{{") for stream in held].count("{{"), end=" "); say(get, "{OK}")
input()
for stream in held:
    stream.shutdown(socket.SHUT_WR); rest(stream)
for _ in range(5):
    stream = dial("{OK}"); stream.sendall(b"GET /hang HTTP/1.1\r\nHost: {OK}\r\n\r\n")
    stream.shutdown(socket.SHUT_WR); rest(stream)
say(get, "{OK}")"#
        );
        let task = daemon.begin(probe(internet(), &program));
        assert_eq!(said(&daemon.run(probe(internet(), "say(get, 'ok.test')"))), "hello");
        daemon.post(&task, "/stdin", "\n");
        let task = daemon.wait(&task);
        assert_eq!(said(&task), "3 refused hello");
        assert_eq!(denied(&task), ["203.0.113.10:80 connection_limit"]);
    });
}

#[test]
fn bytes_new_connections_and_lookups_go_no_faster_than_their_rates() {
    sealed(|world| {
        let daemon = world.daemon(
            "allow_internet = true\n[limits]\negress_mib_per_second = 1\negress_connections_per_second = 4\ndns_queries_per_second = 10",
        );
        let program = "import time
def timed(work):
    start = time.monotonic(); work(); print(time.monotonic() - start)
timed(lambda: [rest(stream) for stream in [dial('ok.test') for _ in range(3)]
    if not stream.sendall(b'GET /zeros/3145728 HTTP/1.0\\r\\n\\r\\n')])
timed(lambda: [get('203.0.113.10') for _ in range(25)])
timed(lambda: [socket.gethostbyname('ok.test') for _ in range(50)])";
        let task = daemon.run(probe(internet(), program));
        let seconds: Vec<f64> = stdout(&task).lines().map(|line| line.parse().unwrap()).collect();
        // One second's worth may come at once, and each connection's last write is on credit.
        assert!(seconds[0] > 5.0 && seconds[1] > 4.5 && seconds[2] > 3.5, "{seconds:?}");
    });
}

#[test]
fn a_reader_that_stalls_and_a_flood_of_destinations_cost_bounded_memory() {
    sealed(|world| {
        let daemon = world.daemon("allow = ['ok.test']\n[limits]\ndns_queries_per_second = 100000");
        let program = "stalled = [dial('ok.test') for _ in range(8)]
for stream in stalled:
    stream.sendall(b'GET /zeros/4000000000 HTTP/1.0\\r\\n\\r\\n')
for number in range(200):
    try: socket.gethostbyname(f'n{number}.test')
    except OSError: pass
    socket.socket().connect_ex(('10.1.2.3', 1000 + number))
print(len(get('ok.test', 80, None, '/zeros/40000000')))";
        let task = daemon.run(probe(allow(&["ok.test"]), program));
        assert_eq!(said(&task), "40000000");
        assert!(task["egress"]["allowed"][0]["bytes_received"].as_u64().unwrap() > 40_000_000);
        let peak = &daemon.gateway().unwrap().status("VmHWM")[0];
        assert!(peak.trim_end_matches(" kB").parse::<u64>().unwrap() < 40 << 10, "{peak}");
        assert_eq!((denied(&task).len(), &task["egress"]["truncated"]), (129, &json!(true)));
    });
}
