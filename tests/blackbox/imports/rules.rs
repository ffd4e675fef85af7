//! What the operator can require of an image.

use super::{assert_refused, daemon, pull, restart};
use crate::fixture::*;

#[test]
fn only_a_signature_of_this_image_by_a_trusted_key_lets_it_in() {
    let (registry, mut daemon) = (Registry::start(), daemon(""));
    imported(&daemon.import(json!({"reference": registry.of("static"), "name": "earlier"})));
    restart(&mut daemon, &format!("registries.signature_key_files = [{:?}]", sample("trusted.pub")));
    for name in ["bundle", "claim", "index"] {
        let reference = registry.of(&format!("signed/{name}"));
        assert!(text(&imported(&pull(&daemon, &reference))["signed_by"]).starts_with("sha256:"));
        assert_eq!(stdout(&daemon.run(json!({"image": reference}))), "1000\n/\n");
    }
    let front = Front::start(&registry, |head| match head.contains("/referrers/") {
        true => Reply::Own("500 Broken".into(), String::new()),
        false => Reply::Forward,
    });
    imported(&pull(&daemon, front.of("signed/claim")));
    let wrong = ["other-bundle", "other-claim", "attested", "replayed"];
    let wrong = wrong.map(|name| (format!("signed/{name}"), "no signature by a trusted key"));
    for (name, why) in wrong.into_iter().chain([("plain".into(), "no cosign signature")]) {
        assert_failed(&pull(&daemon, registry.of(&name)), "signature_invalid", &[why]);
        assert_refused(
            &daemon,
            "/v1/tasks",
            json!({"image": registry.of(&name)}),
            "signature_invalid",
            &[why],
        );
    }
    assert_refused(
        &daemon,
        "/v1/tasks",
        json!({"image": "earlier"}),
        "image_not_allowed",
        &["without a signature"],
    );
    let archive = json!({"name": "unsigned", "upload": daemon.upload(vec![0; 1024])["id"]});
    assert_refused(&daemon, "/v1/images", archive, "image_not_allowed", &["registries.allow_archives"]);
    let on_host = run(&mut daemon.install.embercell(&["images", "import", &registry.of("plain")]));
    assert_mentions(&on_host.stderr, &["no cosign signature"]);
}

#[test]
fn registries_can_be_limited_and_digests_required() {
    let (registry, mut daemon) = (Registry::start(), daemon(""));
    imported(&daemon.import(json!({"reference": registry.of("plain"), "name": "earlier"})));
    let asked = registry.served("");
    restart(
        &mut daemon,
        &format!("registries.allow = [{:?}]\nregistries.require_digest = true", registry.of("signed")),
    );
    let pinned = |name: &str| format!("{}@{}", registry.of(name), registry.digest("plain"));
    for (image, setting) in [
        (pinned("plain"), "registries.allow"),
        (pinned("signed-by-nobody"), "registries.allow"),
        (registry.of("signed/claim"), "registries.require_digest"),
    ] {
        assert_refused(&daemon, "/v1/images", json!({"reference": image}), "image_not_allowed", &[setting]);
        assert_refused(&daemon, "/v1/tasks", json!({"image": image}), "image_not_allowed", &[setting]);
    }
    assert_refused(
        &daemon,
        "/v1/tasks",
        json!({"image": "earlier"}),
        "image_not_allowed",
        &["registries.allow"],
    );
    let build = json!({"name": "built", "build": {"commands": ["true"]}});
    assert_refused(&daemon, "/v1/images", build, "image_not_allowed", &["registries.allow_archives"]);
    assert_eq!(registry.served(""), asked);
    assert_eq!(stdout(&daemon.run(json!({"image": pinned("signed/claim")}))), "1000\n/\n");
}
