use std::fs;

use nix::sys::signal::Signal;

use crate::fixture::*;

fn readiness(daemon: &Daemon) -> String {
    let answer: Value = daemon.http.get(format!("{}/readyz", daemon.url)).send().unwrap().json().unwrap();
    answer["detail"].as_str().unwrap_or("ready").to_owned()
}

#[test]
fn a_tier_that_cannot_start_sandboxes_makes_the_server_unready_until_it_can() {
    // A mount namespace of its own, in which the host can be broken for it alone.
    let mut daemon = Daemon::after("mount --make-rprivate /", Install::new("pools = []"));
    let inside = |script: &str| shell(&format!("nsenter --mount --target {} {script}", daemon.pid()));
    inside("mount --bind /dev/null /dev/loop-control");
    assert_eq!(daemon.sh("true")["error"]["code"], "sandbox_start_failed");
    eventually("it is not ready", || readiness(&daemon) != "ready");
    assert_eq!(
        readiness(&daemon),
        "the untrusted tier cannot start sandboxes; `/v1/status` shows an operator why"
    );
    assert_mentions(text(&daemon.status()["tiers"][0]["error"]), &["an operator's key"]);

    inside("umount /dev/loop-control");
    eventually("it is ready again, though no task came", || readiness(&daemon) == "ready");
    daemon.key = daemon.install.create_key("--tenant acme --role operator");
    let tiers = json!([{"runtime": "gvisor", "error": null}, {"tier": "standard", "runtime": null}, {}]);
    assert_includes(&daemon.status()["tiers"], &tiers);
}

#[test]
fn so_does_the_loss_of_the_default_image_or_of_the_gateway() {
    let install = Install::with_own_catalog("");
    let (name, roots) = (install.path("assets/images/names").join(sha256("base")), install.path("roots.pem"));
    fs::copy("/etc/ssl/certs/ca-certificates.crt", &roots).unwrap();
    install.configure(&format!("assets_dir = {:?}\negress.ca_file = {roots:?}", install.path("assets")));
    let mut daemon = Daemon::on(install);
    daemon.key = daemon.install.create_key("--tenant acme --role operator");
    let aside = daemon.install.path("aside");

    fs::rename(&name, &aside).unwrap();
    assert_mentions(&readiness(&daemon), &["untrusted tier"]);
    assert_mentions(text(&daemon.status()["tiers"][0]["error"]), &["base", "embercell setup"]);
    fs::rename(&aside, &name).unwrap();
    assert_eq!(readiness(&daemon), "ready");

    fs::rename(&roots, &aside).unwrap();
    signal(daemon.gateway().unwrap().pid, Signal::SIGKILL);
    eventually("it is not ready", || readiness(&daemon).contains("gateway"));
    fs::rename(&aside, &roots).unwrap();
    eventually("it is ready again", || readiness(&daemon) == "ready");
    daemon.stop(Signal::SIGINT);
    assert_mentions(&daemon.log(), &["sandboxes have no network"]);
    fs::write(daemon.install.path("log"), "").unwrap();
}
