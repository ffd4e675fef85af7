//! A microVM's own kernel kills for memory, so the agent and the rest of the task live on.

use crate::fixture::*;
use crate::limits::TINY;

#[test]
fn only_the_process_that_took_too_much_is_killed() {
    let daemon = Daemon::with(TINY);
    assert_eq!(
        stdout(&daemon.sh("python3 -c 'b\"x\" * (256 << 20)' || echo coped with $?")),
        "coped with 137\n"
    );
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
fn a_program_that_grows_in_small_steps_is_killed_and_does_not_hang() {
    let daemon = Daemon::with(TINY);
    let sandbox = daemon.create(json!({}));
    let bystander = daemon.background(&sandbox, "sh", "echo up; exec cat");
    let growing = "x = []\nwhile True: x.append(str(len(x)) * 10)";
    assert_eq!(daemon.python_in(&sandbox, growing)["state"], "out_of_memory");

    // An upload is not charged to the workload, so now the whole guest runs out before the workload's limit.
    for route in ["a", "b", "c"].map(|name| format!("/files?path=/dev/shm/{name}")) {
        Daemon::ok(daemon.at(Method::PUT, &sandbox, &route).body(vec![1; 12 << 20]));
    }
    assert_eq!(daemon.python_in(&sandbox, growing)["state"], "out_of_memory");
    assert_eq!(daemon.ask(&sandbox, &bystander, "alive"), "alive");
}

#[test]
fn a_program_that_only_just_fits_survives_short_commands_beside_it() {
    let daemon = Daemon::with(TINY);
    let sandbox = daemon.create(json!({}));
    let holding = "
def read(name): return open('/sys/fs/cgroup/workload/memory.' + name).read()
def counter(key): return int(dict(line.split() for line in read('stat').splitlines())[key])
def spare(): return int(read('max')) - int(read('current')) + counter('file')
held = []
while spare() > 10 << 20: held.append(b'x' * (4 << 20))
while spare() > 1900 << 10: held.append(b'x' * (128 << 10))
print('full', flush=True)
while True: print(counter(input()), flush=True)";
    let holder = daemon.background(&sandbox, "python3", holding);
    let pages_read_again =
        || daemon.ask(&sandbox, &holder, "workingset_refault_file").parse::<u64>().unwrap();
    let before = pages_read_again();
    let commands = "until [ $SECONDS -ge 16 ]; do ls / && date && perl -e 1 || exit; done >/dev/null";
    stdout(&daemon.tell(&sandbox, "/commands?wait=290", json!({"command": ["bash", "-c", commands]})));
    assert_eq!(daemon.look(&sandbox, &holder)["state"], "running");
    assert!(pages_read_again() > before + 2048, "the commands had room enough");
}

#[test]
fn a_program_may_keep_scanning_a_mapped_file_that_does_not_fit_in_memory() {
    let daemon = Daemon::with(TINY);
    let scanning = "
import mmap, os, time
file = open('data', 'w+b')
for _ in range(24): file.write(b'x' * (1 << 20))
file.flush(); os.fsync(file.fileno())
held, data, began = b'x' * (69 << 20), mmap.mmap(file.fileno(), 0), time.time()
while time.time() < began + 12: data[::4096]
print(open('/sys/fs/cgroup/workload/memory.stat').read().split('workingset_refault_file')[1].split()[0])";
    let task = daemon.run(json!({"command": ["python3", "-c", scanning]}));
    let pages_read_again: u64 = stdout(&task).trim().parse().unwrap();
    assert!(pages_read_again > 10_000, "{pages_read_again}");
}
