//! Both runtimes in one daemon, as the default config has them.

use crate::fixture::*;

#[test]
fn each_tier_runs_on_its_own_runtime_and_the_result_says_which() {
    let mut daemon = Daemon::with("tiers = {}");
    assert_eq!(daemon.log().matches("its boundary holds").count(), 3);
    daemon.key = daemon.install.create_key("--tenant acme --tier-floor trusted");
    for (asked, tier, runtime) in [
        (None, "untrusted", "firecracker"),
        (Some("standard"), "standard", "gvisor"),
        (Some("trusted"), "trusted", "gvisor"),
    ] {
        let task = daemon.run(json!({"command": ["uname", "-r"], "tier": asked}));
        assert_eq!(json!([task["isolation"]["tier"], task["isolation"]["runtime"]]), json!([tier, runtime]));
        assert_eq!(stdout(&task).ends_with("-embercell\n"), runtime == "firecracker");
    }
}

#[test]
fn a_missing_runsc_stops_the_start_though_microvms_work() {
    let install = Install::new("");
    let assets = install.with_assets(&["firecracker", "kernels", "images"]);
    install.configure(&format!("assets_dir = {assets:?}\ntiers = {{}}"));
    let finished = run(&mut install.embercell(&["serve"]));
    assert_eq!(finished.code, Some(1));
    assert_mentions(&finished.stderr, &["standard tier", "no runsc"]);
    assert!(!finished.stderr.contains("listening"));
}

#[test]
fn without_kvm_an_untrusted_task_does_not_fall_back_to_gvisor() {
    let finished =
        Install::new("tiers = {}").sabotaged("mount --bind /dev/null /dev/kvm", "run --local -- echo ran");
    assert_eq!((finished.code, finished.stdout.as_str()), (Some(125), ""));
    assert_mentions(&finished.stderr, &["KVM is not usable"]);
}
