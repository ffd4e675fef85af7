//! Clones of one snapshot must not act as the same machine.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use crate::fixture::*;

#[test]
fn the_clock_of_an_old_snapshot_is_the_hosts() {
    let daemon = Daemon::start();
    // Long enough that the snapshot's own time would be caught out.
    std::thread::sleep(Duration::from_secs(3));
    let task = daemon
        .begin(json!({"command": ["bash", "-c", "echo; read _; echo $EPOCHREALTIME"], "stdin_open": true}));
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    daemon.post(&task, "/stdin", "\n");
    let guest: f64 = stdout(&daemon.wait(&task)).trim().parse().unwrap();
    assert!((before - 1.0..now() + 1.0).contains(&guest), "{guest} is not between {before} and {}", now());
}

#[test]
fn twenty_clones_differ_in_randomness_and_identity() {
    let daemon = Daemon::start();
    let script = "od -An -N16 -tx8 /dev/urandom; cat /proc/sys/kernel/random/boot_id /etc/hostname";
    let tasks: Vec<_> = (0..20).map(|_| daemon.submit(json!({"command": script}))).collect();
    let outputs: String = tasks.iter().map(|task| stdout(&daemon.wait(task)).to_owned()).collect();
    assert_eq!(outputs.lines().collect::<BTreeSet<_>>().len(), 60, "{outputs}");
}

#[test]
fn two_clones_that_write_one_path_each_read_their_own() {
    let daemon = Daemon::start();
    // Past the guest's cache both ways, so that it is the disks that are tested.
    let script =
        "yes $NAME | dd of=same bs=4096 count=1 iflag=fullblock oflag=direct status=none; sync; echo; read _
                  dd if=same bs=4096 iflag=direct status=none | uniq";
    let names = ["one", "two"];
    let tasks =
        names.map(|name| daemon.begin(json!({"command": script, "env": {"NAME": name}, "stdin_open": true})));
    for (task, name) in tasks.iter().zip(names) {
        daemon.post(task, "/stdin", "\n");
        assert_eq!(stdout(&daemon.wait(task)).trim(), name);
    }
    assert_eq!(stdout(&daemon.sh("ls")), "");
}

#[test]
fn timers_work_on_every_cpu_after_a_restore() {
    let daemon = Daemon::with("sizes.pair = { cpus = 2, memory_mib = 256, disk_mib = 64 }");
    assert_eq!(
        stdout(&daemon.sh("nproc; for cpu in 0 1; do taskset -c $cpu sleep 0.1 && echo $cpu; done")),
        "2\n0\n1\n"
    );
}

#[test]
fn a_snapshot_is_taken_once_and_again_if_it_is_damaged() {
    let daemon = Daemon::on(Install::with_own_snapshots(""));
    let boots = || daemon.log().matches("booting a microVM").count();
    assert_eq!((stdout(&daemon.sh("echo ok")), boots()), ("ok\n", 1));
    for (name, expected_boots) in [("state", 2), ("memory", 3)] {
        let snapshot =
            std::fs::read_dir(daemon.install.state_dir().join("snapshots/names")).unwrap().next().unwrap();
        let path = snapshot.unwrap().path().join(name);
        let garbage = vec![0xa5; path.metadata().unwrap().len().min(1 << 20) as usize];
        std::fs::remove_file(&path).unwrap();
        std::fs::write(&path, garbage).unwrap();
        for task in [(); 3].map(|()| daemon.submit(json!({"command": "echo ok"}))) {
            assert_eq!(stdout(&daemon.wait(&task)), "ok\n");
        }
        assert_eq!(boots(), expected_boots);
    }
}
