//! Carrying a setup to a host with no network, and taking it off again.

use std::fs;

use nix::sys::signal::Signal;

use crate::fixture::*;

#[test]
fn a_bundle_sets_up_a_host_with_no_network_and_removal_leaves_only_what_is_not_ours() {
    sealed(|_| {
        let maker = Install::with_own_catalog("");
        let bundle = maker.path("bundle.tar.gz").display().to_string();
        let printed = maker.manage(&format!("setup --make-bundle {bundle}"));
        let bytes = fs::read(&bundle).unwrap();
        assert_eq!(printed, format!("{}  {bundle}\n", sha256(&bytes)));

        let install = Install::with_own_snapshots("");
        let assets = install.with_assets(&[]);
        fs::write(install.path("cut.tar.gz"), &bytes[..1 << 20]).unwrap();
        shell(&format!("tar -czf {:?} -T /dev/null", install.path("other.tar.gz")));
        for (file, why) in [("cut.tar.gz", "nothing was installed"), ("other.tar.gz", "--make-bundle")] {
            let refused = run(&mut install.embercell(&["setup", "--bundle", file]));
            assert_mentions(&refused.stderr, &[why]);
            assert!(refused.code == Some(1) && !assets.join("gvisor").exists());
        }
        install.manage(&format!("setup --bundle {bundle}"));
        // It finds all in place, and so needs no network either.
        install.manage("setup");
        let (_, original) = Install::host_base();
        let [original, copy] = [&original, &entries(&assets.join("images/roots"))[0]].map(|image| {
            shell(&format!("cd {image:?}/root && find . -printf '%p %y %m %U %G %n %l\\n' | sort"))
        });
        assert!(original == copy && copy.contains("./usr/bin/su f 4755 0 0"));

        // Some of everything that a state_dir can hold.
        let mut daemon = Daemon::on(install);
        daemon.install.put_secret("create token --tenant acme --host api.test", "a-value-0123456789");
        daemon.upload(vec![1]);
        assert_eq!(stdout(&daemon.python("print(6*7)")), "42\n");
        let sandbox = daemon.create(json!({"env": {"A": "b"}}));
        let remove = |daemon: &Daemon, words: &[&str]| {
            run(daemon.install.embercell(&["setup", "--remove"]).args(words))
        };
        assert_mentions(&remove(&daemon, &["everything", "--yes"]).stderr, &["another Embercell is using"]);
        daemon.stop(Signal::SIGTERM);
        assert_mentions(&remove(&daemon, &["everything"]).stderr, &["--yes"]);
        assert_eq!(daemon.sandboxes().len(), 1);
        assert_eq!((remove(&daemon, &["sandboxes"]).code, daemon.sandboxes().len()), (Some(0), 0));
        daemon.start_again();
        assert_eq!(daemon.until_state(&sandbox, "error")["error"]["code"], "interrupted");
        daemon.create(json!({}));
        daemon.stop(Signal::SIGKILL);

        let neighbour = Daemon::with(&format!("assets_dir = {assets:?}"));
        assert_mentions(&remove(&daemon, &["everything", "--yes"]).stderr, &["another state_dir"]);
        assert_eq!(stdout(&neighbour.sh("echo whole")), "whole\n");
        drop(neighbour);
        let note = daemon.install.state_dir().join("notes.txt");
        fs::write(&note, "the operator's").unwrap();
        assert_mentions(&remove(&daemon, &["everything", "--yes"]).stderr, &["notes.txt", "Removed"]);
        assert_eq!((entries(&daemon.install.state_dir()), assets.exists()), (vec![note], false));
        let owners = entries("/run/embercell/uid-blocks".as_ref()).into_iter().flat_map(fs::read_link);
        assert_eq!(owners.filter(|owner| owner.starts_with(daemon.install.state_dir())).count(), 0);
    });
}

#[test]
fn removal_takes_nothing_from_folders_that_were_never_used() {
    let install = Install::with_own_snapshots("");
    let (state, assets) = (install.path("srv"), install.path("opt"));
    let theirs = ["srv/images/a", "srv/sandboxes/b", "srv/local/c", "opt/firecracker/d", "opt/images/e"];
    for path in theirs.map(|path| install.path(path)) {
        fs::create_dir_all(path.parent().unwrap()).and(fs::write(path, "theirs")).unwrap();
    }
    let config = install.path("mistyped.toml");
    fs::write(&config, format!("state_dir = {state:?}\nassets_dir = {assets:?}")).unwrap();
    let list = || shell(&format!("find {state:?} {assets:?} | sort"));
    let before = list();
    let removed =
        run(install.embercell(&["setup", "--remove", "everything", "--yes", "--config"]).arg(config));
    assert_eq!((removed.code, list()), (Some(0), before), "{}", removed.stderr);
    assert_mentions(&removed.stderr, &["srv/images", "opt/firecracker"]);
}
