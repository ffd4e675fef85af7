//! Taking and restoring snapshots.

use crate::fixture::*;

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
