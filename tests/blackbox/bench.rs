//! `embercell bench`, at the smallest scale. Its figures are not judged here.

use crate::fixture::*;

#[test]
fn the_benchmark_measures_every_case_and_baseline_and_leaves_nothing() {
    let install = Install::new("");
    let report: Value =
        serde_json::from_str(&install.manage("bench --samples 1 --burst 2 --idle 2 --json")).unwrap();
    let report = &report["runtimes"][0];
    let names: Vec<_> = report["cases"].as_array().unwrap().iter().map(|case| text(&case["name"])).collect();
    let baselines = if on_gvisor() { "runc run" } else { "bare command; bare restore; bare loop" };
    assert_eq!(
        names.join("; "),
        format!("warm; warm, large pool; miss; cold; burst; sustained; {baselines}")
    );
    let [warm, cold] = [0, 3].map(|index| &report["cases"][index]);
    let phases = ["queued_ms", "start_ms", "run_ms", "rest_ms"].map(|phase| warm[phase].as_f64().unwrap());
    assert!(
        (phases.iter().sum::<f64>() - warm["p50_ms"].as_f64().unwrap()).abs() < 0.01 && cold["samples"] == 1
    );
    assert!(
        report["comparisons"].as_array().unwrap().iter().all(|row| row["value"].as_f64() > Some(0.0)),
        "{report:#}"
    );
    let folder = install.state_dir().join("bench");
    assert!(!folder.exists() && Sandbox::all_of(&folder).is_empty());
}
