//! The start of `serve`, TLS, and `doctor`.

use std::fs;

use crate::fixture::*;

#[test]
fn serve_names_what_keeps_it_from_starting() {
    let daemon = Daemon::start();
    let refusal = |install: &Install| {
        let finished = run(&mut install.embercell(&["serve"]));
        assert_eq!(finished.code, Some(1));
        finished.stderr
    };
    assert_mentions(&refusal(&daemon.install), &["another Embercell"]);
    let install = Install::new(
        "lisen = 1\nlisten = '0.0.0.0:0'\ntiers = { paranoid = {}, standard.runtime = 'docker' }",
    );
    assert_mentions(&refusal(&install), &["lisen", "in the clear", "paranoid", "docker"]);
    install.configure("tls = { certificate_file = '/absent.pem', key_file = '/absent.key' }");
    assert_mentions(&refusal(&install), &["tls.certificate_file", "/absent.pem"]);
    install.with_assets(&["firecracker", "kernels", "gvisor"]);
    assert_mentions(&refusal(&install), &["no image named \"base\"", "embercell setup"]);
}

#[test]
fn with_tls_it_serves_only_those_who_speak_it() {
    let install = Install::new("");
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (install.path("certificate.pem"), install.path("key.pem"));
    fs::write(&certificate, identity.cert.pem()).unwrap();
    fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    install.configure(&format!("tls = {{ certificate_file = {certificate:?}, key_file = {key:?} }}"));
    let daemon = Daemon::on(install);
    assert!(daemon.url.starts_with("https://"));

    // A caller who never begins the handshake holds nobody up.
    let _silent = std::net::TcpStream::connect(daemon.url.trim_start_matches("https://")).unwrap();
    let echo = || {
        let mut command = daemon.cli(&["run", "--", "echo", "secure"]);
        command.env("NO_PROXY", "*");
        command
    };
    assert_eq!(run(echo().env("SSL_CERT_FILE", &certificate)).stdout, "secure\n");
    assert_eq!(run(&mut echo()).code, Some(125));
    let sandboxes = |words: &[&str]| {
        run(daemon
            .cli(&[&["sandboxes"], words].concat())
            .env("NO_PROXY", "*")
            .env("SSL_CERT_FILE", &certificate))
        .stdout
    };
    assert!(sandboxes(&["port", sandboxes(&["create"]).trim(), "8000"]).starts_with("https://"));
    assert!(daemon.http.get(format!("{}/healthz", daemon.url.replace("https", "http"))).send().is_err());
}

#[test]
fn doctor_proves_the_tiers_and_gives_each_weakness_a_remedy() {
    let checks: Vec<Value> = serde_json::from_str(&Install::new("").manage("doctor --json")).unwrap();
    let names: Vec<_> = checks.iter().map(|check| text(&check["name"])).collect();
    let of_runtime: &[&str] = if on_gvisor() { &["runsc"] } else { &["vm starts", "firecracker"] };
    assert_eq!(
        names,
        [&["kvm", "cgroups", "swap", "ksm", "smt"], of_runtime, &["tier untrusted", "gateway"]].concat()
    );
    assert!(checks.iter().all(|check| (check["status"] == "ok") == check["remedy"].is_null()), "{checks:?}");
    assert!(checks.iter().rev().take(2).all(|proof| proof["status"] == "ok"), "{checks:?}");
}
