//! A sandbox and its files outlast what happens in it and around it, and its results stay true.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::fixture::*;

fn with_note(daemon: &Daemon) -> Value {
    daemon.create(json!({"files": [{"path": "note", "content": "kept"}]}))
}

#[test]
fn what_a_command_left_running_adds_to_its_output_also_after_a_restart() {
    let mut daemon = Daemon::with("drain_seconds = 0");
    let sandbox = daemon.create(json!({}));
    let script = "(until [ -e go ]; do sleep 0.1; done; seq 5) & echo started";
    let command = daemon.tell(&sandbox, "/commands?wait=290", json!({"command": script}));
    assert_eq!((stdout(&command), &command["output_open"]), ("started\n", &json!(true)));
    let route = format!("/commands/{}", text(&command["id"]));
    assert_eq!(daemon.read(&sandbox, &format!("{route}/stdout?follow=true")).text().unwrap(), "started\n");

    daemon.stop(Signal::SIGKILL);
    daemon.start_again();
    daemon.exec(&sandbox, "touch go");
    eventually("its output has ended", || daemon.look(&sandbox, &route)["output_open"] == false);
    assert_eq!(stdout(&daemon.look(&sandbox, &route)), "started\n1\n2\n3\n4\n5\n");
}

#[test]
fn a_command_whose_server_dies_as_it_starts_gets_its_input_or_an_error() {
    let mut daemon = Daemon::unpooled();
    let sandbox = daemon.create(json!({}));
    let input = "hello".repeat(100_000);
    let request = |daemon: &Daemon, key: &str| {
        let request = daemon.at(Method::POST, &sandbox, "/commands?wait=290").header("idempotency-key", key);
        request.json(&json!({"command": ["wc", "-c"], "stdin": input}))
    };
    for round in 0..3 {
        // While the guest is stopped, the socket fills up between one command's start and its input.
        let guest = daemon.sandboxes()[0].pid;
        signal(guest, Signal::SIGSTOP);
        let keys = Vec::from_iter((0..3).map(|number| format!("{round} {number}")));
        let callers = Vec::from_iter(
            keys.iter().map(|key| request(&daemon, key)).map(|call| std::thread::spawn(|| call.send())),
        );
        eventually("all are recorded", || {
            daemon.look(&sandbox, "/commands")["items"].as_array().unwrap().len() == 3 * (round + 1)
        });
        daemon.stop(Signal::SIGKILL);
        signal(guest, Signal::SIGCONT);
        callers.into_iter().for_each(|caller| drop(caller.join()));
        daemon.start_again();
        for key in &keys {
            let command: Value = Daemon::ok(request(&daemon, key)).json().unwrap();
            assert!(command["state"] == "error" || stdout(&command) == "500000\n", "{command:#}");
        }
    }
    eventually("no input is kept", || daemon.install.files_containing("hellohello").is_empty());
}

#[test]
fn a_command_that_runs_out_of_memory_is_stopped_and_the_sandbox_goes_on() {
    let daemon = Daemon::start();
    let sandbox = with_note(&daemon);
    let server = daemon.background(&sandbox, "sh", "echo up; exec cat");
    let many_files = "import os\nos.makedirs(d := f'many/{os.getpid()}')\nfor name in range(250_000): open(f'{d}/{name}', 'w')";
    let python = |program| {
        let command = daemon.python_in(&sandbox, program);
        assert_eq!(daemon.exec(&sandbox, "cat note"), "kept");
        (command["state"] == "out_of_memory", text(&command["stderr"]["preview"]).contains("MemoryError"))
    };
    assert_eq!(python("x = []\nwhile 1: x.append(b'x' * 50_000_000)"), (true, false));
    assert_eq!(python("b = b'x' * (1 << 30)"), (!on_gvisor(), on_gvisor()));
    daemon.exec(&sandbox, "head -c 400M /dev/zero >big");
    assert_eq!(python("a = open('big', 'rb').read(); b = open('big', 'rb').read()"), (true, false));
    // A microVM keeps its files on its disk, and runs out of inodes.
    if on_gvisor() {
        assert_eq!(python("open('/dev/zero', 'rb').read(1 << 30)"), (false, true));
        (0..3).for_each(|_| assert_eq!(python(many_files), (true, false)));
        daemon.exec(&sandbox, "du -s many");
    }
    assert_eq!(daemon.exec(&sandbox, "rm -rf big many; ls"), "note\n");
    assert_eq!(daemon.ask(&sandbox, &server, "alive"), "alive");
}

#[test]
fn a_guest_that_is_too_busy_to_answer_is_not_taken_for_a_dead_one() {
    let patience = if on_gvisor() { "start_timeout_seconds = 2" } else { "" };
    let daemon = Daemon::with(&format!("capacity.pool_memory_mib = 0\n{patience}"));
    let sandbox = with_note(&daemon);
    // As beside many busy neighbours, it gets a twentieth of a CPU.
    let quota = daemon.sandboxes()[0].cgroup_file("cpu.max", "cpu.cfs_quota_us");
    std::fs::write(&quota, "5000").unwrap();
    std::thread::scope(|scope| {
        let echo = |number| {
            let (daemon, sandbox) = (&daemon, &sandbox);
            scope.spawn(move || {
                assert_eq!(daemon.exec(sandbox, &format!("echo {number}")), format!("{number}\n"))
            })
        };
        (0..250).for_each(|number| _ = echo(number));
        // Longer than its heartbeats and its start timeout together.
        std::thread::sleep(Duration::from_secs(20));
        let _ = std::fs::write(&quota, "100000");
    });
    assert_eq!(daemon.exec(&sandbox, "cat note"), "kept");
}

#[test]
fn calls_that_its_expiry_cuts_short_say_that_the_sandbox_has_ended() {
    let daemon = Daemon::shared();
    for _ in 0..2 {
        let sandbox = daemon.create(json!({}));
        let keep_calling = |route: &str, body: Value| loop {
            let answer: Value =
                daemon.at(Method::POST, &sandbox, route).json(&body).send().unwrap().json().unwrap();
            if let Some(code) = answer["code"].as_str().or(answer["error"]["code"].as_str()) {
                return assert_eq!(code, "sandbox_ended", "{answer:#}");
            }
        };
        daemon.tell(&sandbox, "/extend", json!({"ttl_seconds": 1}));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| keep_calling("/commands?wait=290", json!({"command": ["true"]})));
                scope.spawn(|| keep_calling("/files/mkdir", json!({"path": "folder"})));
            }
        });
    }
}

#[test]
fn a_host_whose_disk_fills_up_refuses_a_write_and_loses_nothing() {
    let (mut daemon, disk) =
        Daemon::on_own_disk("sizes.small = { cpus = 1, memory_mib = 128, disk_mib = 256 }");
    let sandbox = with_note(&daemon);
    disk.leave_free_mib(70);
    let put = daemon.at(Method::PUT, &sandbox, "/files?path=note").body(vec![1; 8 << 20]);
    assert_eq!(Daemon::refused(put).0, 507);
    // Its own disk was set aside at its start.
    let script = "yes | head -c 100M >big; sync; tr -d 'y\\n' <big | wc -c; cat note";
    assert_eq!(daemon.exec(&sandbox, script), "0\nkept");
    if on_gvisor() {
        // A guest's `sync` leaves its files in the host's cache.
        shell(&format!("sync --file-system {:?}", daemon.sandboxes()[0].of_runsc("overlay")));
    }
    assert!(disk.free_mib() >= 60);
    daemon.stop(Signal::SIGINT);
}
