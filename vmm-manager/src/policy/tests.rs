use embercell_images::{Accounts, ImageConfig};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::record::Size;

fn admit_json(request: Value) -> Result<(Plan, Inputs), Refusal> {
    let passwd = "root:x:0:0::/root:/bin/sh\ntoor:x:0:5::/:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n";
    let image = ImageFacts {
        digest: "sha256:0".into(),
        config: ImageConfig {
            user: "user".into(),
            workdir: "/home/user".into(),
            command: vec!["bash".into()],
            env: [("LANG".into(), "C".into())].into(),
        },
        accounts: Accounts::parse(passwd, "root:x:0:user\n"),
    };
    admit(serde_json::from_value(request).unwrap(), &image, &Config::default())
}

fn plan(request: Value) -> Plan {
    admit_json(request).unwrap().0
}

fn refusal(request: Value) -> Refusal {
    admit_json(request).err().expect("admitted")
}

#[test]
fn an_empty_request_gets_the_images_command_in_the_smallest_size() {
    let Plan { profile, job } = plan(json!({"command": null}));
    assert_eq!(job.argv, ["bash"]);
    assert_eq!((job.workdir.as_str(), job.timeout.as_secs()), ("/home/user", 600));
    assert_eq!((job.env["HOME"].as_str(), job.env["LANG"].as_str()), ("/home/user", "C"));
    assert_eq!(profile.size(), Size { cpus: 1, memory_mib: 512, disk_mib: 4096 });
}

#[test]
fn a_string_runs_under_the_shell_and_a_relative_workdir_is_under_the_images() {
    let job = plan(json!({"command": "a | b", "workdir": "./src/"})).job;
    assert_eq!(job.argv, ["/bin/sh", "-c", "a | b"]);
    assert_eq!(job.workdir, "/home/user/src");
}

#[test]
fn root_is_refused_under_every_name() {
    for user in ["root", "0", "00", "+0", "toor", "0:1000", "user:0", "user:root"] {
        assert_eq!(refusal(json!({"user": user})), Refusal::RootNotAllowed, "{user}");
    }
    assert_eq!(plan(json!({})).profile.user().groups, [0; 0]);
}

#[test]
fn a_refusal_names_its_field() {
    let upload = uuid::Uuid::nil();
    for (request, field) in [
        (json!({"command": []}), "command"),
        (json!({"command": " "}), "command"),
        (json!({"command": ["a", "b\0"]}), "command[1]"),
        (json!({"command": "x".repeat(128 << 10)}), "command"),
        (json!({"command": vec!["x".repeat(100_000); 10]}), "command"),
        (json!({"env": {"A=B": "c"}}), "env"),
        (json!({"env": {"A": "\0"}}), "env.A"),
        (json!({"user": "ghost"}), "user"),
        (json!({"tier": "trusted"}), "tier"),
        (json!({"workdir": "../up"}), "workdir"),
        (json!({"timeout_seconds": 0}), "timeout_seconds"),
        (json!({"timeout_seconds": 1e300}), "timeout_seconds"),
        (json!({"retries": 11}), "retries"),
        (json!({"resources": {"cpus": 0}}), "resources.cpus"),
        (json!({"resources": {"cpus": 99}}), "resources"),
        (json!({"artifacts": ["ok", "a/***"]}), "artifacts[1]"),
        (json!({"labels": {"a=b": ""}}), "labels"),
        (json!({"labels": {"a": "\n"}}), "labels.a"),
        (json!({"stdin": "a", "stdin_base64": "YQ=="}), "stdin_base64"),
        (json!({"stdin_upload": upload, "stdin_open": true}), "stdin_open"),
        (json!({"files": [{"path": "a"}]}), "files[0]"),
        (json!({"files": [{"path": "a/", "content": ""}]}), "files[0].path"),
        (json!({"files": [{"path": "a", "content": "", "mode": "4755"}]}), "files[0].mode"),
        (json!({"files": [{"path": "a", "content_base64": "%"}]}), "files[0].content_base64"),
        (json!({"files": [{"path": "a", "upload": "../x"}]}), "files[0].upload"),
        (json!({"egress": {"allow": ["example.com"]}}), "egress"),
        (json!({"egress": {"allow_internet": true}}), "egress"),
        (json!({"secrets": {"TOKEN": "example"}}), "secrets"),
    ] {
        assert_eq!(refusal(request).field(), field);
    }
}

#[test]
fn base64_may_be_wrapped_or_unpadded() {
    for encoded in ["YWJjZA==", "YWJj\r\nZA==\n", "YWJjZA"] {
        let (_, inputs) = admit_json(json!({"stdin_base64": encoded})).unwrap();
        assert!(inputs.stdin == Some(Content::Inline(b"abcd".to_vec())), "{encoded}");
    }
}

proptest! {
    #[test]
    fn a_request_gets_the_smallest_size_that_fits(cpus in 1..6u32, memory in 1..9000u32, disk in 1..40_000u32) {
        let fits = |size: &Size| size.cpus >= cpus && size.memory_mib >= memory && size.disk_mib >= disk;
        let sizes = Config::default().sizes;
        let expected = ["small", "medium", "large"].map(|name| sizes[name]).into_iter().find(fits);
        let admitted = admit_json(json!({"resources": {"cpus": cpus, "memory_mib": memory, "disk_mib": disk}}));
        prop_assert_eq!(admitted.ok().map(|(plan, _)| plan.profile.size()), expected);
    }
}
