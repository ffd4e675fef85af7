//! Workloads that use up memory, disk or processes. The agent must outlive each of them.

use std::os::unix::fs::MetadataExt;

use crate::fixture::*;

const TINY: &str = "sizes.tiny = { cpus = 1, memory_mib = 128, disk_mib = 32 }\nlimits.processes = 64";

#[test]
fn allocating_twice_the_memory_is_reported_truly() {
    let daemon = Daemon::with(TINY);
    let hog = "python3 -c 'b\"x\" * (256 << 20)'";
    let task =
        daemon.run(json!({"command": format!("echo before | tee note; exec {hog}"), "artifacts": ["note"]}));
    assert_eq!(
        json!([task["state"], task["signal"], task["stdout"]["preview"]]),
        json!(["out_of_memory", 9, "before\n"])
    );
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"before\n");
    assert_eq!(daemon.sh(&format!("{hog}; exit $?"))["state"], "out_of_memory");
    assert_eq!(stdout(&daemon.sh(&format!("{hog} || echo coped"))), "coped\n");
}

#[test]
fn memory_that_outlives_its_process_does_not_starve_the_agent() {
    let daemon = Daemon::with(TINY);
    let hoard = r#"
import ctypes
libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p
open("note", "w").write("kept")
while True:
    address = libc.shmat(libc.shmget(0, 1 << 20, 0o600), None, 0)
    ctypes.memset(address, 1, 1 << 20); libc.shmdt(ctypes.c_void_p(address))
"#;
    let task = daemon.run(json!({"command": ["python3", "-c", hoard], "artifacts": ["note"]}));
    assert_eq!(task["state"], "out_of_memory");
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept");
}

#[test]
fn filling_each_writable_mount_ends_in_enospc_and_the_host_stays_bounded() {
    let daemon = Daemon::with(TINY);
    let script = r#"
        echo kept >note
        for mount in $(cut -d' ' -f2 /proc/mounts | sort -u); do test -w "$mount" && echo "$mount" >&2; done
        for folder in /dev/shm /home/user /tmp /var/tmp /run/lock; do
            head -c 200M /dev/zero 2>&1 >$folder/fill | grep -c 'No space left'
            [ $folder != /dev/shm ] || rm $folder/fill
        done | paste -s
        read _"#;
    let task =
        daemon.begin(json!({"command": ["bash", "-c", script], "stdin_open": true, "artifacts": ["note"]}));
    let disk = daemon.vmms()[0].proc("root/disk.ext4").metadata().unwrap();
    assert!(disk.len() == 32 << 20 && disk.blocks() * 512 <= 33 << 20);
    daemon.post(&task, "/stdin", "\n");
    let task = daemon.wait(&task);
    assert_eq!(stdout(&task), "1\t1\t1\t1\t1\n");
    assert_eq!(task["stderr"]["preview"], "/dev/mqueue\n/dev/shm\n");
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept\n");
}

#[test]
fn processes_are_capped_and_a_fork_bomb_can_be_cancelled() {
    let daemon = Daemon::with(TINY);
    let count = "
import os, time
try:
    for count in range(1, 100):
        os.fork() or (time.sleep(3000), os._exit(0))
except BlockingIOError:
    print(count)
";
    assert_eq!(stdout(&daemon.python(count)), "64\n");

    let bomb = "echo kept >note; perl -e '$| = 1; 1 while defined fork; print qq(full\\n); fork while 1'";
    let task = daemon.begin(json!({"command": bomb, "artifacts": ["note"]}));
    assert_eq!(stdout(&daemon.sh("echo neighbour")), "neighbour\n");
    let task = daemon.post(&task, "/cancel?wait=290", "");
    assert_eq!(task["state"], "cancelled");
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept\n");
}
