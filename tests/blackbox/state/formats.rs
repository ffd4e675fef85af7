//! Opens what each released format stored. `tests/formats/record` made the archives, and they never change.

use std::fs;

use crate::fixture::*;

#[test]
fn a_state_dir_of_the_first_format_opens_whole_and_its_queued_task_runs() {
    open(1, 12, |_| {});
}

#[test]
fn a_state_dir_of_the_second_format_opens_whole_and_its_queued_sandbox_runs() {
    open(2, 16, |daemon| {
        let queued = fs::read_to_string(daemon.install.path("queued-sandbox")).unwrap();
        let sandbox = daemon.until_state(&serde_json::from_str(&queued).unwrap(), "running");
        assert_eq!(daemon.read(&sandbox, "/files?path=file").text().unwrap(), "inline");
        assert_eq!(daemon.ask(&sandbox, "/commands/main", "heard"), "heard");
    });
}

fn open(format: u32, answer_count: usize, check_more: impl FnOnce(&Daemon) + Send) {
    sealed(|world| {
        let mut daemon = world.daemon("");
        daemon.stop(nix::sys::signal::Signal::SIGINT);
        let (archive, state) =
            (format!("{}/formats/{format}.tar.gz", env!("CARGO_MANIFEST_DIR")), daemon.install.state_dir());
        shell(&format!(
            "cd {:?}; tar xpzf {archive:?}; rm -r {state:?}; mv state {state:?}",
            daemon.install.path("")
        ));
        let recorded = |name: &str| fs::read_to_string(daemon.install.path(name)).unwrap();
        let [key, answers, queued, head] = ["key", "answers", "queued", "audit-head"].map(recorded);
        daemon.key = key.trim().to_owned();
        daemon.restart_with(&world.config("allow = ['ok.test']"));

        for line in answers.lines() {
            let (path, then) = line.split_once(' ').unwrap();
            let now = Daemon::ok(daemon.request(Method::GET, path)).text().unwrap();
            match serde_json::from_str(then) {
                Ok(then) => assert_includes(&serde_json::from_str(&now).unwrap(), &then),
                Err(_) => assert_eq!(now, then, "{path}"),
            }
        }
        assert_eq!(answers.lines().count(), answer_count);
        check_more(&daemon);
        // It needs its image, its upload, its file and its secret.
        let queued = daemon.wait(&serde_json::from_str(&queued).unwrap());
        assert_eq!(stdout(&queued), "uploaded");
        assert_eq!(daemon.bytes(&queued, "/artifacts/file"), b"inline");
        let script = r#"curl -s -H "Authorization: $T" https://ok.test/"#;
        daemon.run(json!({"command": script, "secrets": {"T": "forge"}, "egress": {"allow": ["ok.test"]}}));
        assert_eq!(world.seen("token-value").len(), 1);
        daemon.install.manage(&format!("audit verify --contains {}", head.trim()));
    });
}
