//! One sandbox, or the host's disk, fails. Its task gets a clear error, and a neighbour goes on.

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;

use crate::fixture::*;

fn waiting(daemon: &Daemon, then: &str) -> Value {
    daemon.begin(json!({"command": format!("hostname; cat; {then}"), "stdin_open": true}))
}

fn release(daemon: &Daemon, task: &Value) -> Value {
    daemon.post(task, "/stdin?close=true", "");
    daemon.wait(task)
}

#[track_caller]
fn assert_error(task: &Value, code: &str, part: &str) {
    assert_eq!(json!([task["state"], task["error"]["code"]]), json!(["error", code]), "{task:#}");
    assert_mentions(text(&task["error"]["message"]), &[part]);
}

#[test]
fn a_hung_runtime_and_an_agent_that_breaks_the_protocol_each_fail_only_their_own_task() {
    let daemon = Daemon::unpooled();
    let [hung, babbling, neighbour] = [(); 3].map(|()| waiting(&daemon, "echo alive"));
    let sandbox_of = |task: &Value| {
        let said = daemon.bytes(task, "/stdout");
        daemon.sandboxes().into_iter().find(|one| said.starts_with(one.hostname().as_bytes())).unwrap()
    };
    signal(sandbox_of(&hung).pid, Signal::SIGSTOP);
    sandbox_of(&babbling).speak_as_agent(&[0xff; 64]);

    assert_error(&daemon.wait(&babbling), "agent_failed", "broke the protocol");
    let hung = daemon.wait(&hung);
    assert_error(&hung, "sandbox_lost", "start_timeout_seconds");
    assert_eq!(hung["stdout"]["truncated"], true);
    assert_mentions(stdout(&release(&daemon, &neighbour)), &["alive"]);
}

#[test]
fn a_full_disk_refuses_new_work_and_fails_only_the_task_that_needs_room() {
    // Each test has a thread of its own, and this mount goes with it.
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    let install = Install::with_own_snapshots("capacity.pool_memory_mib = 0");
    let (image, state) = (install.path("disk"), install.state_dir());
    shell(&format!(
        "mount --make-rprivate /; truncate -s 16G {image:?}; mke2fs -q -t ext4 -m 0 -J size=16 {image:?}
        mount -o loop,noinit_itable {image:?} {state:?}"
    ));
    let mut daemon = Daemon::on(install);
    let earlier = daemon.sh("echo kept");
    let (writer, neighbour) = (waiting(&daemon, "head -c 50M /dev/zero"), waiting(&daemon, "echo alive"));
    eventually("there is a reserve", || state.join("reserve").exists());
    let fill = || {
        let more = "fallocate -o $(stat -c %s ballast) -l $size ballast 2>/dev/null";
        shell(&format!(
            "cd {state:?}; touch ballast; for size in 1G 32M 1M 4K; do while {more}; do :; done; done"
        ))
    };
    fill();

    for (method, path) in
        [(Method::POST, "/v1/tasks"), (Method::POST, "/v1/uploads"), (Method::GET, "/readyz")]
    {
        assert_eq!(daemon.refusal(method, path, json!({})), (507, "disk_full".into()), "{path}");
    }
    assert_error(&release(&daemon, &writer), "disk_full", "disk is full");
    assert_eq!(daemon.bytes(&earlier, "/stdout"), b"kept\n");
    Daemon::ok(daemon.on_task(Method::DELETE, &writer, ""));

    shell(&format!("truncate -s -24M {state:?}/ballast"));
    daemon.stop(Signal::SIGKILL);
    daemon.start_again();
    assert_mentions(&daemon.log(), &["too little disk"]);
    Daemon::ok(daemon.on_task(Method::DELETE, &earlier, ""));

    shell(&format!("truncate -s -500M {state:?}/ballast"));
    assert_mentions(stdout(&release(&daemon, &neighbour)), &["alive"]);
    // The disk is no longer full, but has no room for a task's.
    eventually("it is not ready", || daemon.request(Method::GET, "/readyz").send().unwrap().status() == 503);
    std::fs::remove_file(state.join("ballast")).unwrap();
    assert_eq!(stdout(&daemon.sh("echo again")), "again\n");
    Daemon::ok(daemon.request(Method::GET, "/readyz"));
    daemon.stop(Signal::SIGINT);
    daemon.install.manage("audit verify");
    std::fs::remove_file(state.join("reserve")).ok();
    fill();
    assert_mentions(&run(&mut daemon.install.embercell(&["serve"])).stderr, &["the disk under", "is full"]);
    shell(&format!("umount --lazy {state:?}"));
}
