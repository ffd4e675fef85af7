//! The boundary as the host sees it, and the Restricted profile as a workload does.

use std::fs;

use crate::fixture::*;

const IDLE: &str = "echo; sleep 3000";

#[test]
fn the_runtime_is_unprivileged_chrooted_under_seccomp_and_in_its_own_namespaces() {
    let daemon = Daemon::shared();
    let _tasks = [(); 2].map(|()| daemon.begin(json!({"command": IDLE})));
    let sandboxes = daemon.sandboxes();
    assert_eq!(sandboxes.len(), 2);
    for sandbox in &sandboxes {
        let all_threads = |name, holds: &dyn Fn(&str) -> bool| {
            let values = sandbox.status(name);
            assert!(values.len() >= 3 && values.iter().all(|value| holds(value)), "{name}: {values:?}");
        };
        all_threads("Uid", &|ids| ids.split('\t').all(|id| id != "0"));
        all_threads("Gid", &|ids| ids.split('\t').all(|id| id != "0"));
        all_threads("CapEff", &|set| set == "0000000000000000");
        all_threads("Seccomp", &|mode| mode == "2");
        assert!(
            !String::from_utf8_lossy(&fs::read(sandbox.proc("environ")).unwrap()).contains("host-secret")
        );
        assert!(!sandbox.proc("root/usr").exists() && !sandbox.proc("root/var").exists());
        assert_eq!(sandbox.cgroup_number("cpu.max", "cpu.cfs_quota_us"), 100_000);
        assert_eq!(sandbox.memory_limit_mib(), if on_gvisor() { 676 } else { 612 });
        assert_eq!(sandbox.cgroup_number("pids.max", "pids.max"), if on_gvisor() { 8704 } else { 17 });
    }
    for namespace in ["ns/pid", "ns/net", "ns/mnt", "ns/ipc"] {
        let links = [
            format!("/proc/self/{namespace}").into(),
            sandboxes[0].proc(namespace),
            sandboxes[1].proc(namespace),
        ];
        let [host, first, second] = links.map(|link| fs::read_link(link).unwrap());
        assert!(host != first && host != second && first != second, "{namespace}");
    }
}

/// Prints who the process is: its ids, its capability sets, no_new_privs, and its seccomp mode.
const WHO_AM_I: &str = r#"
import ctypes, os
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
sets = [int(status["Cap" + name], 16) for name in ["Inh", "Prm", "Eff", "Bnd"]]
print(os.getresuid(), os.getgid(), os.getgroups(), sets, ctypes.CDLL(None).prctl(39, 0, 0, 0, 0), status["Seccomp"].strip())
"#;

#[test]
fn a_workload_meets_the_restricted_profile() {
    assert_eq!(stdout(&Daemon::shared().python(WHO_AM_I)), "(1000, 1000, 1000) 1000 [] [0, 0, 0, 0] 1 2\n");
}

const ESCAPES: &str = r#"
import ctypes, os, socket
libc = ctypes.CDLL(None, use_errno=True)
def attempt(name, action):
    try:
        print(name, "refused" if action() == -1 else "ALLOWED")
    except OSError:
        print(name, "refused")
attempt("vsock", lambda: libc.socket(40, 1, 0))
print("by the filter:", os.strerror(ctypes.get_errno()))
attempt("socket", lambda: os.stat("/dev/embercell/agent.sock"))
attempt("memory", lambda: open("/proc/1/mem", "rb").read(0))
attempt("trace", lambda: libc.ptrace(16, 1, 0, 0))
attempt("unshare", lambda: libc.unshare(0))
attempt("mount", lambda: libc.mount(b"a", b"/mnt", b"tmpfs", 0, None))
# gVisor shows the agent's descriptors. None may lead to its socket.
reached = [fd for fd in range(32) if socket.socket(socket.AF_UNIX).connect_ex(f"/proc/1/fd/{fd}") == 0]
print(reached, sorted(name for _, name in socket.if_nameindex()))
"#;
const ALL_REFUSED: &str = "vsock refused\nby the filter: Operation not permitted\nsocket refused\nmemory refused\ntrace refused\nunshare refused\nmount refused\n[] ['eth0', 'lo']\n";

#[test]
fn a_workload_cannot_reach_the_agent() {
    let daemon = Daemon::shared();
    assert_eq!(stdout(&daemon.python(ESCAPES)), ALL_REFUSED);
    let script = "kill -9 1; echo >/proc/1/fd/1 && echo console; head -c1 /dev/vdb; test -w /dev/ttyS0 && echo console; echo alive";
    assert_eq!(stdout(&daemon.sh(script)), "alive\n");
}

#[test]
fn no_host_variable_file_or_key_is_visible() {
    let daemon = Daemon::shared();
    let task = daemon.run(json!({"command": ["env"]}));
    let names: Vec<_> = stdout(&task).lines().map(|line| line.split('=').next().unwrap()).collect();
    assert_eq!(
        names.join(" "),
        "HOME LANG LOGNAME PATH PIP_BREAK_SYSTEM_PACKAGES PYTHONUNBUFFERED SHELL USER"
    );

    let script = r#"
        for path in "$STATE" "$ASSETS" /etc/embercell /run/embercell /run/embercell-gvisor; do test -e "$path" && echo "$path"; done
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/cmdline /proc/mounts /proc/self/mountinfo | tr '\0' '\n' >/tmp/seen
        grep -c -e 'host-secre[t]' -e 'ember_[0-9a-f]' /tmp/seen; grep -c 'embercell-test[s]' /proc/self/mountinfo; true"#;
    let env = json!({"STATE": daemon.install.state_dir(), "ASSETS": Install::host_assets()});
    assert_eq!(stdout(&daemon.run(json!({"command": script, "env": env}))), "0\n0\n");
}

#[test]
fn root_needs_the_operators_word_and_is_still_confined() {
    let daemon = Daemon::start();
    let as_root = |program: &str| json!({"command": ["python3", "-c", program], "user": "root"});
    let (status, problem) = Daemon::refused(daemon.request(Method::POST, "/v1/tasks").json(&as_root("")));
    assert_eq!(status, 403);
    assert_mentions(text(&problem["detail"]), &["allow_root", "embercell tenants update"]);

    daemon.install.manage("tenants update acme --allow-root true");
    let task = daemon.run(as_root(&format!("{WHO_AM_I}open('/etc/passwd', 'w').write('defaced')")));
    // gVisor ignores setuid bits, and may report no_new_privs for that reason.
    let who = if on_gvisor() { stdout(&task).replace("] 1 2", "] 0 2") } else { stdout(&task).into() };
    assert_eq!(who, "(0, 0, 0) 0 [] [0, 251, 251, 251] 0 2\n");
    assert_eq!(json!([task["isolation"]["user"], task["isolation"]["allow_root"]]), json!(["root", true]));
    assert_eq!(stdout(&daemon.run(as_root(ESCAPES))), ALL_REFUSED);
    assert_eq!(stdout(&daemon.sh("id -un; head -c 5 /etc/passwd")), "user\nroot:");
}

#[test]
fn the_base_image_says_nothing_of_the_host_that_built_it() {
    let task = Daemon::shared().sh(
        "cat /etc/resolv.conf /etc/apt/sources.list /etc/apt/*/99mmdebstrap /etc/apt/sources.list.d/*; true",
    );
    assert_eq!(stdout(&task), "nameserver 198.18.0.1\n");
}
