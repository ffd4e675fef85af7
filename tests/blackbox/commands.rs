//! What a command gets, and how its end is reported.

use crate::fixture::*;

#[test]
fn a_result_says_what_ran_and_what_isolated_it() {
    let daemon = Daemon::shared();
    let request = json!({
        "command": ["python3", "main.py"],
        "files": [{"path": "main.py", "content": "print(6*7)"}],
        "labels": {"run": "7"},
        "timeout_seconds": 200,
        "resources": {"memory_mib": 300},
    });
    let response = Daemon::ok(daemon.request(Method::POST, "/v1/tasks?wait=290").json(&request));
    assert_eq!(response.status(), 200);
    let task: Value = response.json().unwrap();

    assert_eq!(task["stdout"], json!({"preview": "42\n", "size_bytes": 3, "truncated": false}));
    assert_eq!(
        json!([task["state"], task["exit_code"], task["signal"], task["error"]]),
        json!(["succeeded", 0, null, null])
    );
    assert_eq!(
        json!([task["labels"], task["timeout_seconds"], task["attempt"]]),
        json!([{"run": "7"}, 200, 1])
    );
    assert_eq!(task["resources"], json!({"cpus": 1, "memory_mib": 512, "disk_mib": 4096}));
    let digest = text(&task["isolation"]["image_digest"]);
    assert!(digest.starts_with("sha256:") && digest.len() == 71);
    let isolation = json!({"tier": "untrusted", "runtime": runtime(), "user": "user", "allow_root": false,
                           "replaced_user": null, "image_digest": digest, "start": "pool"});
    assert_eq!(task["isolation"], isolation);
    assert!(
        ["created_at", "started_at", "ended_at"]
            .map(|name| text(&task[name]).parse::<jiff::Timestamp>().unwrap())
            .is_sorted()
    );
    for measured in [
        "/timings/queued_ms",
        "/timings/start_ms",
        "/timings/run_ms",
        "/usage/cpu_ms",
        "/usage/peak_memory_mib",
    ] {
        assert!(task.pointer(measured).unwrap().as_f64().unwrap() > 0.0, "{measured}");
    }
}

#[test]
fn exit_codes_and_signals_are_reported() {
    let daemon = Daemon::shared();
    for (script, expected) in [
        ("exit 3", json!(["failed", 3, null])),
        ("exit 137", json!(["failed", 137, null])),
        ("kill -9 $$", json!(["failed", null, 9])),
        ("kill -40 $$", json!(["failed", null, 40])),
    ] {
        let task = daemon.sh(script);
        assert_eq!(json!([task["state"], task["exit_code"], task["signal"]]), expected, "{script}");
    }
}

#[test]
fn a_command_that_cannot_start_gets_a_clear_result() {
    let daemon = Daemon::shared();
    for (request, exit_code, code, named) in [
        (json!({"command": ["no-such-program"]}), json!(127), "command_not_found", "no-such-program"),
        (json!({"command": ["/etc/passwd"]}), json!(126), "command_not_executable", "/etc/passwd"),
        (json!({"command": "true", "workdir": "/root"}), json!(null), "workdir_unusable", "/root"),
    ] {
        let task = daemon.run(request);
        assert_eq!(
            json!([task["state"], task["exit_code"], task["error"]["code"]]),
            json!(["failed", exit_code, code])
        );
        assert_mentions(text(&task["error"]["message"]), &[named]);
    }
}

#[test]
fn the_request_overrides_the_images_user_variables_and_folder() {
    let daemon = Daemon::shared();
    let script = "id -un; pwd; touch here; echo $HOME $LANG $A";
    assert_eq!(stdout(&daemon.sh(script)), "user\n/home/user\n/home/user C.UTF-8\n");
    let task = daemon.run(json!({"command": script, "user": "nobody", "workdir": "/work/new", "env": {"LANG": "C", "A": "é 1"}}));
    assert_eq!(stdout(&task), "nobody\n/work/new\n/nonexistent C é 1\n");
    assert_eq!(task["isolation"]["user"], "nobody");
    assert_eq!(stdout(&daemon.run(json!({"stdin": "echo $0"}))), "bash\n");
}

#[test]
fn variables_are_never_returned_or_logged_and_are_erased() {
    let daemon = Daemon::shared();
    let request =
        json!({"command": "echo ${#TOKEN}; cat", "env": {"TOKEN": "hunter2-value"}, "stdin_open": true});
    let task = daemon.begin(request);
    assert_ne!(daemon.install.files_containing("hunter2-value"), "");
    daemon.post(&task, "/stdin?close=true", "");
    let task = daemon.wait(&task);
    assert_eq!(stdout(&task), "13\n");
    assert_eq!(daemon.install.files_containing("hunter2-value"), "");
    let (_, problem) = Daemon::refused(
        daemon.request(Method::POST, "/v1/tasks").json(&json!({"env": "TOKEN=hunter2-value"})),
    );
    assert!(!format!("{task} {problem} {}", daemon.log()).contains("hunter2"));
}

#[test]
fn a_background_process_does_not_hold_the_result_up() {
    let daemon = Daemon::shared();
    for script in ["sleep 3000 & echo ok", "yes >&2 & echo ok"] {
        assert_eq!(stdout(&daemon.sh(script)), "ok\n");
    }
}

#[test]
fn a_timeout_leaves_no_survivor_and_keeps_output_and_artifacts() {
    let daemon = Daemon::unpooled();
    let task = daemon.run(json!({"command": "setsid sleep 3000 & sleep 3000", "timeout_seconds": 1}));
    assert_eq!(json!([task["state"], task["exit_code"]]), json!(["timed_out", null]));
    daemon.until_no_sandbox_is_left();

    // The link leads to the survivor's entry in /proc, if there is a survivor.
    let script =
        "setsid sleep 3000 & ln -s /proc/$!/cmdline survivor; echo kept | tee note; trap '' TERM; sleep 3000";
    let task =
        daemon.run(json!({"command": script, "timeout_seconds": 8, "artifacts": ["note", "survivor"]}));
    assert_eq!(task["state"], "timed_out");
    assert_eq!(task["stdout"], json!({"preview": "kept\n", "size_bytes": 5, "truncated": false}));
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept\n");
    assert_eq!(task["artifacts_omitted"], json!([{"path": "survivor", "reason": "not_found"}]));
}

#[test]
fn the_guest_looks_like_an_ordinary_machine_to_a_shell() {
    let script = r#"
        set -eu
        echo out >/dev/stdout; echo err >/dev/stderr; cat <(echo substituted)
        getent hosts "$(hostname)" localhost >/dev/null; test "$(hostname)" = "$(cat /etc/hostname)"
        touch /tmp/a /var/tmp/a /dev/shm/a /run/lock/a; stat -c %a / /tmp; umask
        (sleep 0 &); ps -e >/dev/null; df / >/dev/null; free >/dev/null
        git init -q repo && git -C repo -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m a
        curl --version >/dev/null; test -s /etc/ssl/certs/ca-certificates.crt
        yes | head -n 1; echo ${PIPESTATUS[0]}; trap -p; ls -A /tmp
    "#;
    let task = Daemon::shared().sh(script);
    assert_eq!(stdout(&task), "out\nsubstituted\n755\n1777\n0022\ny\n141\na\n");
    assert_eq!(task["stderr"]["preview"], "err\n");
}

#[test]
fn the_guest_looks_like_an_ordinary_machine_to_python() {
    let program = r#"
import asyncio, ctypes, ensurepip, fcntl, importlib.util, multiprocessing, os, pip, pty, socket, threading, venv
print(multiprocessing.Pool(2).map(abs, [-1, -2]))
thread = threading.Thread(target=asyncio.run, args=[asyncio.sleep(0.01)]); thread.start(); thread.join()
for family, address in [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")]:
    with socket.create_server((address, 80), family=family):
        socket.create_connection((address, 80)).close()
print(os.ttyname(pty.openpty()[1]))
with open("file", "w") as file:
    fcntl.flock(file, fcntl.LOCK_EX); os.setxattr("file", "user.a", b"b")
libc = ctypes.CDLL(None)
print(libc.inotify_init() > 0, libc.shmget(0, 4096, 0o600) >= 0, os.memfd_create("m") > 0)
venv.create("env")
cached = open(importlib.util.cache_from_source(venv.__file__), "rb").read(12)
print("bytecode is fresh:", int.from_bytes(cached[8:], "little") == int(os.stat(venv.__file__).st_mtime))
"#;
    let expected = "[1, 2]\n/dev/pts/0\nTrue True True\nbytecode is fresh: True\n";
    assert_eq!(stdout(&Daemon::shared().python(program)), expected);
}

#[test]
fn a_trap_of_a_command_that_asked_to_be_traced_is_not_taken_for_its_exit() {
    // System call 101 is `ptrace`, and its request 0 makes the parent the tracer.
    let command = ["perl", "-e", "syscall(101, 0, 0, 0, 0) == 0 or die; kill USR1, $$"];
    let task = Daemon::unpooled().run(json!({"command": command, "timeout_seconds": 2}));
    assert_eq!(task["state"], "timed_out", "{task:#}");
}

#[test]
fn a_command_goes_on_when_one_child_exits_while_another_is_suspended() {
    let script = "sleep 3000 & kill -STOP $!; until grep -q ') T' /proc/$!/stat; do :; done; grep -c ') T' /proc/$!/stat";
    assert_eq!(stdout(&Daemon::shared().run(json!({"command": format!("{script}; echo on")}))), "1\non\n");
}
