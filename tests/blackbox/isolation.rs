//! The jail as the host sees it, and the Restricted profile as a workload does.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::fixture::*;

const IDLE: &str = "echo; sleep 3000";

#[test]
fn the_vmm_is_unprivileged_chrooted_and_under_seccomp() {
    let daemon = Daemon::start();
    daemon.until_no_sandbox_is_left();
    let _tasks = [(); 2].map(|()| daemon.begin(json!({"command": IDLE})));
    let vmms = daemon.vmms();
    assert_eq!(vmms.len(), 2);
    for vmm in &vmms {
        let all_threads = |name, holds: &dyn Fn(&str) -> bool| {
            let values = vmm.status(name);
            assert!(values.len() >= 3 && values.iter().all(|value| holds(value)), "{name}: {values:?}");
        };
        all_threads("Uid", &|ids| ids.split('\t').all(|id| id != "0"));
        all_threads("Gid", &|ids| ids.split('\t').all(|id| id != "0"));
        all_threads("Groups", &str::is_empty);
        all_threads("CapEff", &|set| set == "0000000000000000");
        all_threads("Seccomp", &|mode| mode == "2");
        assert_eq!(fs::read(vmm.proc("environ")).unwrap(), b"");

        let mut jail: Vec<_> =
            vmm.jail().iter().map(|path| path.file_name().unwrap().display().to_string()).collect();
        jail.sort();
        let expected =
            "api.sock dev disk.ext4 firecracker firecracker.pid image.erofs memory run state vsock.sock";
        assert_eq!(jail.join(" "), expected);
        for shared in ["image.erofs", "memory", "state"].map(|name| vmm.proc("root").join(name)) {
            assert_eq!(
                (shared.metadata().unwrap().uid(), shared.metadata().unwrap().mode() & 0o777),
                (0, 0o444)
            );
            let opened = fs::File::options().write(true).open(&shared);
            assert_eq!(opened.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem);
        }
        assert_eq!([vmm.limit("cpu.max"), vmm.limit("pids.max")], ["100000 100000", "17"]);
        assert_eq!(vmm.limit("memory.max"), (612 << 20).to_string());
    }
    assert_ne!(vmms[0].status("Uid"), vmms[1].status("Uid"));
    for namespace in ["ns/pid", "ns/net", "ns/mnt", "ns/ipc"] {
        let [host, first, second] =
            [format!("/proc/self/{namespace}").into(), vmms[0].proc(namespace), vmms[1].proc(namespace)]
                .map(|link| fs::read_link(link).unwrap());
        assert!(host != first && host != second && first != second, "{namespace}");
    }
}

#[test]
fn a_workload_meets_the_restricted_profile() {
    let task = Daemon::start()
        .sh("id; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | tr -d '\t' | paste -s -d' '");
    let none = ["Inh", "Prm", "Eff", "Bnd", "Amb"].map(|set| format!("Cap{set}:0000000000000000")).join(" ");
    assert_eq!(
        stdout(&task),
        format!("uid=1000(user) gid=1000(user) groups=1000(user)\n{none} NoNewPrivs:1 Seccomp:2\n")
    );
}

#[test]
fn a_workload_cannot_reach_the_agent_or_the_host() {
    let program = r#"
import ctypes, errno, os, socket
def attempt(action):
    try:
        action(); print("allowed")
    except OSError as error:
        print(errno.errorcode[error.errno])
attempt(lambda: socket.socket(socket.AF_VSOCK))
attempt(lambda: os.kill(1, 9))
attempt(lambda: os.listdir("/proc/1/fd"))
attempt(lambda: open("/dev/vdb", "rb"))
attempt(lambda: open("/dev/ttyS0", "wb"))
attempt(lambda: open("/sys/fs/cgroup/cgroup.procs", "w"))
print(ctypes.CDLL(None).unshare(0), socket.if_nameindex(), sorted(os.environ))
"#;
    let variables =
        "'HOME', 'LANG', 'LOGNAME', 'PATH', 'PIP_BREAK_SYSTEM_PACKAGES', 'PYTHONUNBUFFERED', 'SHELL', 'USER'";
    let expected = format!("EPERM\nEPERM\nEACCES\nEACCES\nEACCES\nEACCES\n-1 [(1, 'lo')] [{variables}]\n");
    assert_eq!(stdout(&Daemon::start().python(program)), expected);
}

#[test]
fn the_base_image_says_nothing_of_the_host_that_built_it() {
    let task = Daemon::start().sh(
        "cat /etc/resolv.conf /etc/apt/sources.list /etc/apt/*/99mmdebstrap /etc/apt/sources.list.d/*; true",
    );
    assert_eq!(stdout(&task), "");
}
