//! One sandbox, or the host's disk, fails. Its task gets a clear error, and a neighbour goes on.

use std::io::Write;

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
    let (mut daemon, _disk) = Daemon::on_own_disk("");
    let state = daemon.install.state_dir();
    let earlier = daemon.sh("echo kept");
    let (writer, neighbour) = (waiting(&daemon, "head -c 50M /dev/zero"), waiting(&daemon, "echo alive"));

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
}

#[test]
fn a_command_on_the_host_says_once_why_its_database_failed() {
    let install = Install::new("");
    install.create_key("--tenant acme --owner ci");
    let damage = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('DROP TABLE api_keys')";
    let database = install.state_dir().join("embercell.db");
    assert_eq!(run(install.program("python3").args(["-c", damage]).arg(database)).code, Some(0));
    let listed = run(&mut install.embercell(&["keys", "list"]));
    assert_eq!((listed.code, listed.stderr.lines().count()), (Some(1), 1), "{}", listed.stderr);
    assert_mentions(&listed.stderr, &["no such table: api_keys"]);
}

#[test]
fn an_upload_whose_client_hangs_up_at_the_last_moment_is_on_record_or_gone() {
    let daemon = Daemon::unpooled();
    let lock = "import sqlite3, sys; store = sqlite3.connect(sys.argv[1]); store.execute('BEGIN IMMEDIATE'); print(flush=True); sys.stdin.read()";
    let mut writer = spawn(
        daemon
            .install
            .program("python3")
            .args(["-c", lock])
            .arg(daemon.install.state_dir().join("embercell.db")),
    );
    first_line(writer.stdout.as_mut().unwrap());
    let files = || entries(&daemon.install.state_dir().join("uploads"));

    let mut connection = daemon.connect();
    let request = format!(
        "POST /v1/uploads HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {}\r\nContent-Length: 1\r\n\r\nx",
        daemon.key
    );
    connection.write_all(request.as_bytes()).unwrap();
    eventually("the file has its name", || {
        files().iter().any(|file| !file.to_str().unwrap().contains("/uploads/."))
    });
    let sockets = || daemon.open_files().iter().filter(|file| file.starts_with("socket:")).count();
    let before = sockets();
    drop(connection);
    eventually("the server has noticed", || sockets() < before);
    finish(writer);
    eventually("each file is on record", || files().len() == daemon.list("/v1/uploads").len());
}
