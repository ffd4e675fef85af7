//! Signed statements of what ran.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use nix::sys::signal::Signal;
use ring::signature::{ED25519, UnparsedPublicKey};

use crate::fixture::*;

/// Checks it as the DSSE specification says, with none of the product's code.
fn statement_of(daemon: &Daemon, task: &Value) -> Value {
    let envelope: Value = daemon.get(task, "/receipt").json().unwrap();
    let keys = daemon.call(Method::GET, "/v1/receipt-keys", json!({}));
    let der = STANDARD.decode(text(&keys["items"][0]["public_key_pem"]).lines().nth(1).unwrap()).unwrap();
    let [payload, signature] = [&envelope["payload"], &envelope["signatures"][0]["sig"]]
        .map(|part| STANDARD.decode(text(part)).unwrap());
    let signed =
        [format!("DSSEv1 28 {} {} ", text(&envelope["payloadType"]), payload.len()).as_bytes(), &payload]
            .concat();
    UnparsedPublicKey::new(&ED25519, &der[12..]).verify(&signed, &signature).unwrap();
    assert_eq!(envelope["signatures"][0]["keyid"], format!("sha256:{}", sha256(der)));
    serde_json::from_slice(&payload).unwrap()
}

#[test]
fn a_receipt_names_all_that_went_in_and_came_out_across_a_restart() {
    let mut daemon = Daemon::start();
    let task = daemon.begin(json!({
        "command": "uname -r; cat a b - >out; getent hosts denied.test; echo oh >&2; exit 3",
        "env": {"PASSWORD": "hunter2"}, "stdin": "first ", "stdin_open": true, "artifacts": ["out"],
        "files": [{"path": "a", "content": "a "}, {"path": "b", "upload": daemon.upload("b ".into())["id"]}],
    }));
    assert_eq!(Daemon::refused(daemon.on_task(Method::GET, &task, "/receipt")).1["code"], "task_not_done");
    daemon.stop(Signal::SIGKILL);
    daemon.start_again();
    daemon.post(&task, "/stdin?close=true", "second");
    let task = daemon.wait(&task);

    let (statement, release) = (statement_of(&daemon, &task), text(&task["stdout"]["preview"]));
    let subjects = [("stdout", release), ("stderr", "oh\n"), ("artifacts/out", "a b first second")];
    assert_eq!(
        statement["subject"],
        json!(subjects.map(|(name, content)| json!({"name": name, "digest": {"sha256": sha256(content)}})))
    );
    assert_eq!(
        json!([statement["_type"], statement["predicateType"]]),
        json!(["https://in-toto.io/Statement/v1", "urn:embercell:receipt:v1"])
    );
    let [requested, observed, reported] =
        ["requested", "observed", "reported"].map(|part| &statement["predicate"][part]);
    let file = |name: &str| json!({"path": name, "mode": "0644", "sha256": sha256(format!("{name} ")), "size_bytes": 2});
    assert_eq!(
        json!([requested["command"], requested["files"]]),
        json!([task["command"], [file("a"), file("b")]])
    );
    assert_eq!(requested["stdin"], json!({"sha256": sha256("first second"), "size_bytes": 12}));
    assert_eq!(json!([requested["env_names"], reported["exit_code"]]), json!([["PASSWORD"], 3]));
    assert!(
        !statement.to_string().contains("hunter2") && !statement.to_string().contains(&sha256("hunter2"))
    );
    for name in ["tier", "runtime", "image_digest", "user"] {
        assert_eq!(observed[name], task["isolation"][name]);
    }
    assert_eq!(
        json!([observed["egress"]["denied"][0]["host"], observed["egress"]["incomplete"]]),
        json!(["denied.test", true])
    );
    let versions = &observed["versions"];
    assert_eq!(versions["host_kernel"], fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim());
    assert_eq!(versions["guest_kernel"], json!((!on_gvisor()).then_some(release.trim())));
    assert!(text(&versions["runtime"]).starts_with(if on_gvisor() { "20" } else { "1." }), "{versions}");
}

#[test]
fn verify_needs_no_server_and_finds_any_change() {
    let mut daemon = Daemon::start();
    let task = daemon.run(json!({"command": "echo said; echo made >/tmp/out", "artifacts": ["/tmp/out"]}));
    let (id, folder) = (text(&task["id"]), daemon.install.path(""));
    for (words, file) in
        [(&["receipt", id][..], "receipt"), (&["receipt-key"], "key"), (&["output", id], "stdout")]
    {
        fs::write(folder.join(file), run(daemon.cli(&["tasks"]).args(words)).stdout).unwrap();
    }
    run(&mut daemon.cli(&["tasks", "download", id, "--out-dir", "files"]));
    daemon.stop(Signal::SIGINT);
    let verify = || {
        run(&mut daemon.install.embercell(&[
            "verify",
            "receipt",
            "--key",
            "key",
            "--stdout",
            "stdout",
            "--artifacts",
            "files",
        ]))
    };
    assert_mentions(&verify().stdout, &[id, "2 of 3", "succeeded", runtime()]);

    let envelope: Value = serde_json::from_slice(&fs::read(folder.join("receipt")).unwrap()).unwrap();
    let with = |field: &str, value: String| {
        let mut changed = envelope.clone();
        changed[field] = value.into();
        changed.to_string()
    };
    let signature = text(&envelope["signatures"][0]["sig"]);
    let [payload, signature] = [text(&envelope["payload"]), signature]
        .map(|field| URL_SAFE_NO_PAD.encode(STANDARD.decode(field).unwrap()));
    let url_safe = json!({"payloadType": envelope["payloadType"], "payload": payload, "signatures": [{"sig": signature}]});
    fs::write(folder.join("receipt"), url_safe.to_string()).unwrap();
    assert_eq!(verify().code, Some(0));
    let payload = String::from_utf8(STANDARD.decode(text(&envelope["payload"])).unwrap()).unwrap();
    let other_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap().public_key_pem();
    for (file, content, complaint) in [
        (
            "receipt",
            with("payload", STANDARD.encode(payload.replace("untrusted", "trusted"))),
            "no valid signature",
        ),
        ("receipt", with("payloadType", "text/plain".into()), "no valid signature"),
        ("receipt", task.to_string(), "no DSSE envelope"),
        ("key", other_key, "no valid signature"),
        ("key", "a key".into(), "not an Ed25519 public key"),
        ("stdout", "said".into(), "has as stdout"),
        ("files/tmp/out", "forged\n".into(), "has as artifacts//tmp/out"),
    ] {
        let whole = fs::read(folder.join(file)).unwrap();
        fs::write(folder.join(file), content).unwrap();
        let finished = verify();
        assert_eq!((finished.code, finished.stdout.as_str()), (Some(1), ""), "{complaint}");
        assert_mentions(&finished.stderr, &[complaint]);
        fs::write(folder.join(file), whole).unwrap();
    }
}
