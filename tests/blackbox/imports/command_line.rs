//! `embercell images`, on the host and against a server.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use super::{daemon, names};
use crate::fixture::*;

fn words(text: &str) -> Vec<&str> {
    text.split(' ').collect()
}

#[test]
fn every_kind_of_archive_gives_the_same_tree_on_the_host_and_through_a_server() {
    let daemon = daemon("");
    let path = |name| sample(name).display().to_string();
    shell(&format!("gzip <{} >{:?}", path("docker.tar"), daemon.install.path("saved.tgz")));
    // As ORAS leaves a layout, and as Docker 25.0 saves an image that has no tag.
    shell(&format!(
        r#"cd {:?}; mkdir -p littered/ingest untagged; touch littered/README; tar -xf {} -C littered
        tar --sort=name -cf littered.tar -C littered .; tar -xf {} -C untagged
        echo '{{"manifests": null}}' >untagged/index.json; tar -cf untagged.tar -C untagged ."#,
        daemon.install.path(""),
        path("oci.tar"),
        path("docker.tar")
    ));
    let sources = [
        path("layout") + ":busybox",
        path("oci.tar"),
        path("docker.tar"),
        "saved.tgz".into(),
        "littered.tar".into(),
        "untagged.tar".into(),
        path("root.tar.zst"),
        "-".into(),
    ];
    for (number, source) in sources.iter().enumerate() {
        let on_host = (daemon.install.embercell(&["images"]), daemon.install.path("assets"), "host");
        let on_server = (daemon.cli(&["images", "--url", &daemon.url]), daemon.install.state_dir(), "own");
        for (mut command, folder, place) in [on_host, on_server] {
            command.args(["import", source, "--json", "--name", &format!("{place}{number}")]);
            let child = command.stdin(File::open(sample("oci.tar")).unwrap()).stdout(Stdio::piped()).spawn();
            let named: Value = serde_json::from_str(&finish(child.unwrap()).stdout).unwrap();
            assert_eq!(named["config"]["user"], if source.ends_with("zst") { "" } else { "app" }, "{source}");
            let tree = folder.join("images/roots").join(&text(&named["digest"])[7..]).join("root");
            assert_trees_match(&run(Command::new(sample("list-tree")).arg(tree)).stdout, "busybox", true);
        }
    }
    assert_eq!(daemon.call(Method::GET, "/v1/uploads", json!({}))["items"], json!([]));
}

#[test]
fn images_are_named_listed_shown_and_removed() {
    let (registry, daemon) = (Registry::start(), daemon(""));
    let client = |text: &str| run(daemon.cli(&words(text)).env_remove("EMBERCELL_CONFIG"));
    let saved = client(&format!("images import {}", sample("docker.tar").display()));
    assert_mentions(&saved.stdout, &["example.test/saved:v2", "sha256:"]);
    let ran = client(&format!("run --image {}", registry.of("rooted")));
    assert_eq!(ran.stdout, "1000\n/root/app\n");
    assert_mentions(&ran.stderr, &["importing", "runs as user"]);

    assert_mentions(&client("images").stdout, &["base", "(catalog)", "example.test/saved:v2", "untrusted"]);
    assert_mentions(&daemon.install.manage("images list --tenant acme"), &[&registry.of("rooted")]);
    assert_mentions(&client("images show example.test/saved:v2").stdout, &["/srv/app", "GREETING=hello"]);
    let page = daemon.call(Method::GET, "/v1/images?limit=2", json!({}));
    assert_eq!(names(&daemon, &format!("?cursor={}", text(&page["next_cursor"]))), ["example.test/saved:v2"]);
    assert_mentions(&client("images prune --owner another").stderr, &["--owner"]);
    assert_eq!(client("images prune").stdout.trim(), registry.of("rooted"));
    assert_eq!(client("images remove example.test/saved:v2").code, Some(0));
    assert_eq!(names(&daemon, ""), ["base"]);

    fs::write(daemon.install.path("text.tar"), "x".repeat(2000)).unwrap();
    for (command, complaint) in [
        ("images remove absent".into(), "absent"),
        ("images import ./absent.tar".into(), "No such file"),
        ("images import text.tar --name x".into(), "no tar archive"),
        ("images import Upper/Case".into(), "neither a path"),
        (format!("images import {}", sample("root.tar.zst").display()), "name: is required"),
        (format!("images import {} --name x --user ghost", sample("root.tar.zst").display()), "no such user"),
        (format!("images import {} --name x --cmd [sh]", sample("root.tar.zst").display()), "no JSON list"),
        (format!("images import {} --name x", sample("layout").display()), "by its tag"),
    ] {
        let finished = client(&command);
        assert_eq!(finished.code, Some(1), "{command}");
        assert_mentions(&finished.stderr, &[complaint]);
    }
}

#[test]
fn the_operator_builds_and_runs_an_image_with_no_server() {
    let install = Install::with_own_catalog("");
    fs::write(install.path("tool.py"), "import os; print(os.getcwd(), os.environ['MODE'], os.getuid())")
        .unwrap();
    let mut build = install
        .embercell(&words("images build --name tool --copy-in tool.py --workdir /app --env MODE=fast"));
    build.args([
        "--run",
        "echo building; cp tool.py /usr/local/lib/",
        "--cmd",
        "python3 /usr/local/lib/tool.py",
    ]);
    let built = run(&mut build);
    assert_mentions(&built.stderr, &["+ echo building", "building\n"]);
    assert_eq!((built.code, built.stdout.split_whitespace().next()), (Some(0), Some("tool")));
    assert_eq!(install.manage("run --local --image tool"), "/app fast 1000\n");
}

#[test]
fn an_archive_is_known_by_its_manifest_and_nothing_is_guessed_to_be_a_root() {
    let daemon = daemon("");
    make_small_root(&daemon.install.path(""));
    // Jib names the config so. The volume is not in the layer.
    shell(&format!(
        r#"cd {:?}; mkdir jib project; gzip <root.tar >jib/layer.tar.gz; echo 'FROM scratch' >project/Dockerfile
        echo '{{"os": "linux", "architecture": "amd64", "config": {{"Cmd": ["ls", "-d", "/var/data"], "Volumes": {{"/var/data": {{}}}}}},
          "rootfs": {{"diff_ids": ["sha256:'$(sha256sum <root.tar | cut -c-64)'"]}}}}' >jib/config.json
        echo '[{{"Config": "config.json", "RepoTags": ["jib:1"], "Layers": ["layer.tar.gz"]}}]' >jib/manifest.json
        tar -C jib -cf jib.tar layer.tar.gz config.json manifest.json; tar -C project -cf project.tar ."#,
        daemon.install.path("")
    ));
    assert_eq!(run(&mut daemon.cli(&words("images import ./jib.tar"))).code, Some(0));
    assert_eq!(stdout(&daemon.run(json!({"image": "jib:1"}))), "/var/data\n");
    for source in ["./project", "./project.tar"] {
        let refused = run(&mut daemon.cli(&["images", "import", "--name", "project", source]));
        assert_ne!(refused.code, Some(0));
        assert_mentions(&refused.stderr, &["Dockerfile", "docker save"]);
    }
}
