//! Workloads that use up memory, CPU, disk or processes.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use crate::fixture::*;

pub const TINY: &str = "sizes.tiny = { cpus = 1, memory_mib = 128, disk_mib = 32 }";

#[test]
fn allocating_twice_the_memory_is_reported_truly() {
    let daemon = Daemon::with(TINY);
    let hog = "python3 -c 'b\"x\" * (256 << 20)'";
    let task =
        daemon.begin(json!({"command": format!("echo before; read _; exec {hog}"), "stdin_open": true}));
    daemon.post(&task, "/stdin", "\n");
    let task = daemon.wait(&task);
    assert_eq!(json!([task["state"], task["stdout"]["preview"]]), json!(["out_of_memory", "before\n"]));
    assert_eq!(daemon.sh(&format!("{hog}; exit $?"))["state"], "out_of_memory");
    assert_eq!(stdout(&daemon.sh("echo next")), "next\n");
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
    let disk = daemon.sandboxes()[0].disk().metadata().unwrap();
    assert!(disk.len() == 32 << 20 && disk.blocks() * 512 <= 33 << 20);
    daemon.post(&task, "/stdin", "\n");
    let task = daemon.wait(&task);
    assert_eq!(stdout(&task), "1\t1\t1\t1\t1\n");
    assert_eq!(task["stderr"]["preview"], if on_gvisor() { "/dev/shm\n" } else { "/dev/mqueue\n/dev/shm\n" });
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept\n");
}

#[test]
fn processes_are_capped_and_a_fork_bomb_leaves_a_neighbour_working() {
    let daemon = Daemon::with("limits.processes = 32");
    let count = "
import os, time
try:
    for count in range(1, 100):
        os.fork() or (time.sleep(3000), os._exit(0))
except BlockingIOError:
    print(count)
";
    // gVisor may leave the first process out of its count.
    let reached = stdout(&daemon.python(count)).to_owned();
    assert!(reached == "32\n" || (on_gvisor() && reached == "33\n"), "{reached}");

    let bomb = "echo kept >note; perl -e '$| = 1; 1 while defined fork; print qq(full\\n); fork while 1'";
    let task = daemon.begin(json!({"command": bomb, "artifacts": ["note"]}));
    assert_eq!(stdout(&daemon.sh("echo neighbour")), "neighbour\n");
    let task = daemon.post(&task, "/cancel?wait=290", "");
    assert_eq!(task["state"], "cancelled");
    assert_eq!(daemon.bytes(&task, "/artifacts/note"), b"kept\n");
}

#[test]
fn a_cpu_hog_gets_its_share_and_leaves_a_neighbour_working() {
    let daemon = Daemon::start();
    let task =
        daemon.begin(json!({"command": "for _ in 1 2 3 4 5 6; do (while :; do :; done) & done; echo; wait"}));
    let hog = &daemon.sandboxes()[0];
    let (start, before) = (Instant::now(), hog.cpu_seconds());
    assert_eq!(stdout(&daemon.sh("echo neighbour")), "neighbour\n");
    std::thread::sleep(Duration::from_secs(3));
    let cpus = (hog.cpu_seconds() - before) / start.elapsed().as_secs_f64();
    assert!(cpus > 0.0 && cpus < 1.1, "it had {cpus} CPUs");
    assert_eq!(daemon.post(&task, "/cancel?wait=290", "")["state"], "cancelled");
}

/// There the host's kernel holds a writer back, and not the server or Firecracker.
fn kernel_keeps_the_disk_rate() -> bool {
    on_gvisor() && !on_cgroup_v1()
}

/// Writes `big` in large blocks. Under emulation, small ones would be slower than the rate by themselves.
fn fast_writer(mib: u32) -> String {
    format!("dd if=/dev/zero of=big bs=1M count={mib}")
}

#[test]
fn writing_more_than_fits_in_memory_goes_no_faster_than_the_disk_rate() {
    let daemon = Daemon::with(
        "sizes.tiny = { cpus = 1, memory_mib = 128, disk_mib = 512 }\nlimits.disk_mib_per_second = 5",
    );
    // On cgroup v1 a burst is paid for once it has been seen, so the command outlives its last one.
    let task = daemon.sh(&format!("{}; sleep 1; stat -c %s big", fast_writer(300)));
    assert_eq!(stdout(&task), "314572800\n");
    // At most 192 MiB is still in memory at the end, and one second's worth may come at once.
    assert!(task["timings"]["run_ms"].as_f64().unwrap() > 20_000.0, "{}", task["timings"]);
}

#[test]
fn a_task_that_is_far_ahead_of_its_disk_rate_still_ends_in_order() {
    let daemon = Daemon::with(
        "sizes.tiny = { cpus = 1, memory_mib = 128, disk_mib = 512 }\nlimits.disk_mib_per_second = 1",
    );
    let command = format!("echo before; {}", fast_writer(400));
    let task = daemon.run(json!({"command": command, "timeout_seconds": 8}));
    let output = &task["stdout"];
    assert_eq!(
        json!([task["state"], output["preview"], output["size_bytes"]]),
        json!(["timed_out", "before\n", 7])
    );
    // gVisor cannot stop a process that the kernel holds, so the whole sandbox may have to be killed.
    assert!(output["truncated"] == false || kernel_keeps_the_disk_rate(), "{output}");
}
