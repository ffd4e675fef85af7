//! Opens what each released format stored. `tests/formats/record` made the archives, and they never change.

use std::fs;

use crate::fixture::*;

#[test]
fn a_state_dir_of_the_first_format_opens_whole_and_its_queued_task_runs() {
    open_on_one_host("1", 12, |_| {});
}

#[test]
fn a_state_dir_of_the_second_format_opens_whole_and_its_queued_sandbox_runs() {
    open_on_one_host("2", 16, check_queued_sandbox);
}

#[test]
fn a_state_dir_of_the_third_format_opens_whole_with_what_was_shared() {
    open_on_one_host("3", 17, check_queued_sandbox);
}

#[test]
fn a_state_dir_of_the_fourth_format_opens_whole() {
    open_on_one_host("4", 17, check_queued_sandbox);
}

#[test]
fn a_fleets_database_and_bucket_of_the_first_format_open_whole() {
    open_in_a_fleet("fleet-1", 16);
}

#[test]
fn a_fleets_database_and_bucket_of_the_second_format_open_whole() {
    open_in_a_fleet("fleet-2", 17);
}

fn open_in_a_fleet(format: &str, answer_count: usize) {
    with_fleet(|fleet| {
        let mut install = fleet.host();
        unpack(format, &install);
        fleet.restore(&install.path("database.sql"), &install.path("bucket"));
        fleet.enlist(&mut install, "recorded", "capacity.pool_memory_mib = 0\negress.allow = ['ok.test']");
        check(&mut Daemon::keyless("true", install), answer_count, check_queued_sandbox);
    });
}

fn unpack(format: &str, install: &Install) {
    let (archive, state) = (checkout(&format!("tests/formats/{format}.tar.gz")), install.state_dir());
    shell(&format!("cd {:?}; tar xpzf {archive:?}; rm -r {state:?}; mv state {state:?}", install.path("")));
}

fn recorded(daemon: &Daemon, name: &str) -> String {
    fs::read_to_string(daemon.install.path(name)).unwrap()
}

fn open_on_one_host(format: &str, answer_count: usize, check_more: fn(&Daemon)) {
    sealed(|world| {
        let install = Install::new(&world.config("allow = ['ok.test']"));
        unpack(format, &install);
        let mut daemon = Daemon::keyless("true", install);
        check(&mut daemon, answer_count, check_more);
        let script = r#"curl -s -H "Authorization: $T" https://ok.test/"#;
        daemon.run(json!({"command": script, "secrets": {"T": "forge"}, "egress": {"allow": ["ok.test"]}}));
        assert_eq!(world.seen("token-value").len(), 1);
    });
}

fn check(daemon: &mut Daemon, answer_count: usize, check_more: fn(&Daemon)) {
    let [key, answers, queued, head] =
        ["key", "answers", "queued", "audit-head"].map(|name| recorded(daemon, name));
    daemon.key = key.trim().to_owned();
    for line in answers.lines() {
        let (path, then) = line.split_once(' ').unwrap();
        assert_answers_as_before(daemon, path, then);
    }
    assert_eq!(answers.lines().count(), answer_count);
    check_more(daemon);
    let own =
        std::mem::replace(&mut daemon.key, daemon.install.create_key("--tenant acme --owner colleague"));
    assert_eq!(daemon.refusal(Method::GET, "/v1/images/tiny", json!({})).0, 404);
    assert_eq!(daemon.call(Method::GET, "/v1/secrets/forge", json!({}))["visibility"], "tenant");
    daemon.key = own;
    // It needs its image, its upload, its file and its secret.
    let queued = daemon.wait(&serde_json::from_str(&queued).unwrap());
    assert_eq!(stdout(&queued), "uploaded");
    assert_eq!(daemon.bytes(&queued, "/artifacts/file"), b"inline");
    daemon.install.manage(&format!("audit verify --contains {}", head.trim()));
}

fn check_queued_sandbox(daemon: &Daemon) {
    let queued = serde_json::from_str(&recorded(daemon, "queued-sandbox")).unwrap();
    let sandbox = daemon.until_state(&queued, "running");
    assert_eq!(daemon.read(&sandbox, "/files?path=file").text().unwrap(), "inline");
    assert_eq!(daemon.ask(&sandbox, "/commands/main", "heard"), "heard");
}
