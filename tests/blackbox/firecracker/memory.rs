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
