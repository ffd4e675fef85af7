//! What an imported image is like inside a sandbox.

use std::fs;
use std::path::Path;

use crate::fixture::*;

fn daemon() -> Daemon {
    Daemon::with(&format!("capacity.pool_memory_mib = 0\n{LOOPBACK_REGISTRIES}"))
}

fn assert_same_tree(name: &str) {
    let (registry, daemon) = (Registry::start(), daemon());
    daemon.install.manage("tenants update acme --allow-root true");
    // The static image has nothing but its own command.
    let command = (name != "static").then_some(["/list-tree", "/"]);
    let task = daemon.run(json!({"image": registry.of(name), "command": command, "user": "0"}));
    stdout(&task);
    assert_eq!(task["isolation"]["image_digest"], registry.digest(name));
    assert_trees_match(&String::from_utf8(daemon.bytes(&task, "/stdout")).unwrap(), name, !on_gvisor());
}

#[test]
fn debian_has_the_tree_that_umoci_unpacks() {
    assert_same_tree("debian");
}

#[test]
fn whiteouts_links_owners_modes_and_long_names_are_as_umoci_unpacks_them() {
    let tree = fs::read_to_string(sample("trees/busybox")).unwrap();
    let rows =
        ["\"\" 40751", "104755", "3 of", "70000:70001", "user.note=a", "opaque/before", "opaque/after"];
    assert_mentions(&tree, &rows);
    assert!(!tree.contains("opaque/old") && !tree.contains("odd/gone"));
    assert_same_tree("busybox");
}

#[test]
fn one_static_binary_is_an_image() {
    assert_same_tree("static");
}

#[test]
fn the_images_config_applies_and_the_request_overrides_it() {
    let (registry, daemon) = (Registry::start(), daemon());
    let image = registry.of("busybox");
    assert_eq!(stdout(&daemon.run(json!({"image": image}))), "1234 99 77 /srv/app /home/app hello a=b c\n");
    let task = daemon.run(json!({
        "image": image, "user": "5:6", "workdir": "/odd", "env": {"GREETING": "bye"},
        "command": "echo $(id -u) $(id -G) $(pwd) $GREETING $KEPT; cp setuid /tmp/id; stat -c %a setuid",
    }));
    assert_eq!(stdout(&task), "5 6 /odd bye a=b c\n4755\n");
}

#[test]
fn an_ordinary_user_with_a_home_stands_in_for_an_images_root() {
    let (registry, daemon) = (Registry::start(), daemon());
    let script = "echo $(id -un) $(id -u) $(pwd) $HOME; touch a ~/a && ! touch /bin/a 2>/dev/null";
    let task = daemon.run(json!({"image": registry.of("rooted"), "command": script, "artifacts": ["a"]}));
    assert_eq!(stdout(&task), "user 1000 /root/app /home/user\n");
    assert_eq!(
        json!([task["isolation"]["replaced_user"], task["artifacts"][0]["path"]]),
        json!(["root", "a"])
    );
    let as_root = json!({"image": registry.of("rooted"), "user": "root"});
    assert_eq!(daemon.refusal(Method::POST, "/v1/tasks", as_root), (403, "root_not_allowed".into()));
}

#[test]
fn an_images_links_to_a_host_folder_neither_read_nor_change_it() {
    let daemon = daemon();
    daemon.install.manage("tenants update acme --allow-root true");
    let host = daemon.install.path("host");
    fs::create_dir(&host).unwrap();
    fs::write(host.join("passwd"), "spy:x:7:7::/:/bin/sh\n").unwrap();

    let mut root = tar::Builder::new(Vec::new());
    let climbing = Path::new(&"../".repeat(12)).join(host.strip_prefix("/").unwrap());
    for (name, target) in ["dev", "proc", "sys", "tmp", "etc", "run", "home"]
        .map(|name| (name, &host))
        .into_iter()
        .chain([("up", &climbing)])
    {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_size(0);
        root.append_link(&mut header, name, target).unwrap();
    }
    for name in ["list-tree", "tmp/planted", "up/climbed"] {
        root.append_path_with_name(sample("list-tree"), name).unwrap();
    }
    imported(
        &daemon.import(json!({"name": "links", "config": {"cmd": ["/list-tree"]}, "upload": daemon.upload(root.into_inner().unwrap())["id"]})),
    );

    let task = daemon.run(json!({"image": "links", "command": ["/list-tree", host], "files": [{"path": "/etc/sent", "content": ""}]}));
    let names: Vec<_> = stdout(&task).lines().map(|line| line.split('"').nth(1).unwrap()).collect();
    assert_eq!(names, ["", "climbed", "hostname", "hosts", "planted", "resolv.conf", "sent"]);
    assert_eq!(entries(&host), [host.join("passwd")]);
    assert_eq!(daemon.refusal(Method::POST, "/v1/tasks", json!({"image": "links", "user": "spy"})).0, 422);
}

#[test]
fn a_build_runs_as_root_under_the_egress_policy_and_keeps_what_it_leaves() {
    sealed(|world| {
        let registry = Registry::start();
        let settings = format!(
            "capacity.pool_memory_mib = 0\n{LOOPBACK_REGISTRIES}\n{}",
            world.config("allow = ['ok.test']")
        );
        let daemon = Daemon::with(&settings);
        daemon.install.manage("tenants update acme --allow-root true");
        let commands = [
            "wget -qO /fetched http://ok.test/ && ! wget -qO- http://bad.test/",
            "echo $(id -u) $ONLY_NOW $LASTING $(cat /sent) >/notes; ln /notes /same; chown 5:6 /notes",
            "chmod 4754 /notes; rm -r /odd/opaque /odd/linked",
        ];
        let import = daemon.import(
            json!({"name": "built", "config": {"env": {"LASTING": "kept"}, "cmd": ["true"]}, "build": {
                "image": registry.of("busybox"), "commands": commands, "env": {"ONLY_NOW": "passing"},
                "files": [{"path": "/sent", "content": "sent"}], "egress": {"allow": ["ok.test"]},
            }}),
        );
        assert_eq!(
            json!([imported(&import)["origin"], import["image"]["tier_floor"]]),
            json!(["build", "untrusted"])
        );
        assert_eq!(import["image"]["config"]["entrypoint"], json!(["sh", "-c"]));
        let build = daemon.wait(&json!({"id": import["task"]}));
        assert_eq!(
            json!([build["isolation"]["tier"], build["isolation"]["runtime"]]),
            json!(["untrusted", runtime()])
        );
        assert_eq!(world.reached(), [format!("{OK}:80")]);

        let script = "echo $(cat /fetched /notes) $(id -un) $ONLY_NOW $LASTING $GREETING; stat -c '%h %u:%g %a' /same /odd/linked-too; ls /odd/opaque";
        let task = daemon.run(json!({"image": "built", "command": script}));
        assert_eq!(
            task["stdout"]["preview"],
            "hello0 passing kept sent app kept hello\n2 5:6 4754\n2 0:0 644\n"
        );
        assert_mentions(text(&task["stderr"]["preview"]), &["No such file"]);
    });
}

#[test]
fn a_build_keeps_the_extended_attributes_of_its_base() {
    let (registry, daemon) = (Registry::start(), daemon());
    daemon.install.manage("tenants update acme --allow-root true");
    let attributes_after = |name: &str, command: &str| {
        let build = json!({"image": registry.of("busybox"), "commands": [command]});
        let import = daemon.import(json!({"name": name, "build": build}));
        let digest = text(&imported(&import)["digest"]).trim_start_matches("sha256:").to_owned();
        let tree = daemon.install.state_dir().join("images/roots").join(digest).join("root");
        let listing = run(std::process::Command::new(sample("list-tree")).arg(tree.join("odd"))).stdout;
        let line_of = |file| listing.lines().find(|line| line.starts_with(file)).unwrap().to_owned();
        ["\"labelled\"", "\"listed\""].map(line_of)
    };
    let [labelled, listed] = attributes_after("kept", "chmod 600 /odd/listed");
    assert_mentions(&labelled, &["user.note=a", "security.capability"]);
    assert_mentions(&listed, &["100600", "system.posix_acl_access"]);

    let [labelled, listed] =
        attributes_after("changed", "cd /odd; chown 5 labelled; rm listed; echo >listed");
    assert!(labelled.contains("user.note=a") && !labelled.contains("capability"), "{labelled}");
    assert!(!listed.contains("acl"), "{listed}");
}
