//! `embercell bench`, at the smallest scale. Its figures are not judged here.

use crate::fixture::*;

#[test]
fn the_benchmark_measures_every_case_and_baseline_and_leaves_nothing() {
    let install = Install::new("");
    let report: Value =
        serde_json::from_str(&install.manage("bench --samples 1 --burst 2 --idle 2 --json")).unwrap();
    let report = &report["runtimes"][0];
    let names: Vec<_> = report["cases"].as_array().unwrap().iter().map(|case| text(&case["name"])).collect();
    let baselines = if on_gvisor() {
        "runc_run; live_command; bare_round_trip"
    } else {
        "bare_command; bare_restore; bare_loop; live_command; bare_round_trip; fork; bare_fork"
    };
    assert_eq!(names.join("; "), format!("warm; warm_large_pool; miss; cold; burst; sustained; {baselines}"));
    let [warm, cold] = [0, 3].map(|index| &report["cases"][index]);
    let phases = ["queued_ms", "start_ms", "run_ms", "rest_ms"].map(|phase| warm[phase].as_f64().unwrap());
    assert!(
        (phases.iter().sum::<f64>() - warm["p50_ms"].as_f64().unwrap()).abs() < 0.01 && cold["samples"] == 1
    );
    assert!(
        report["comparisons"].as_array().unwrap().iter().all(|row| row["value"].as_f64() > Some(0.0)),
        "{report:#}"
    );
    assert!(!install.state_dir().join("bench").exists());
}

#[test]
fn a_benchmark_whose_server_is_killed_says_so_and_leaves_nothing() {
    let install = Install::new("");
    let bench = spawn(&mut install.embercell(&["bench", "--idle", "2"]));
    let folder = install.state_dir().join("bench");
    eventually("it has a pool", || {
        Sandbox::gateway_of(&folder).is_some() && !Sandbox::all_of(&folder).is_empty()
    });
    let server = Sandbox::gateway_of(&folder).unwrap().status("PPid").remove(0);
    signal(server.parse().unwrap(), nix::sys::signal::Signal::SIGKILL);
    let finished = finish(bench);
    assert_mentions(&finished.stderr, &["the server ended with", "SIGKILL"]);
    assert!(finished.code == Some(1) && !folder.exists());
}
