//! `setup`, and all the reasons for `serve` not to start.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::fixture::*;

/// Runs `embercell` after `sabotage`, in a mount namespace of its own. Past 15 s it is killed.
fn sabotaged(install: &Install, sabotage: &str, subcommand: &str) -> Finished {
    let script = format!("{sabotage} && exec timeout -s KILL 15 embercell {subcommand}");
    run(install.program("unshare").args(["--mount", "sh", "-c", &script]))
}

/// An `assets_dir` that has some of the host's shelves.
fn assets_with(install: &Install, shelves: &[&str]) -> PathBuf {
    let assets = install.path("assets");
    fs::create_dir(&assets).unwrap();
    for shelf in shelves {
        symlink(Install::host_assets().join(shelf), assets.join(shelf)).unwrap();
    }
    install.configure(&format!("assets_dir = {assets:?}"));
    assets
}

#[test]
fn without_usable_kvm_serve_and_setup_name_the_cause_and_the_remedy() {
    let install = Install::new("");
    let assets = assets_with(&install, &[]);
    let no_flags = "sed -E 's/ (vmx|svm)//g' /proc/cpuinfo >cpuinfo && mount --bind cpuinfo /proc/cpuinfo";
    for (sabotage, cause, remedy) in [
        ("mount -t tmpfs none /dev", "/dev/kvm: No such file", "modprobe"),
        ("mount --bind /dev/null /dev/kvm", "/dev/kvm: Inappropriate ioctl", "modprobe"),
        (no_flags, "neither the vmx nor the svm flag", "nested virtualization"),
    ] {
        for subcommand in ["serve", "setup"] {
            let finished = sabotaged(&install, sabotage, subcommand);
            assert_eq!(finished.code, Some(69), "{sabotage}");
            assert_mentions(&finished.stderr, &["KVM is not usable", cause, remedy]);
        }
    }
    assert_eq!(fs::read_dir(assets).unwrap().count(), 0, "setup began to build");
}

#[test]
fn a_guest_that_hangs_or_dies_at_boot_stops_serve() {
    let install = Install::with_own_snapshots("start_timeout_seconds = 5");
    let kernel = Install::host_assets().join("kernels/names/current/vmlinux");
    let mut bytes = fs::read(&kernel).unwrap();
    // The first instruction becomes an endless loop, and then an illegal one.
    let number = |at: usize| u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize;
    let (entry, headers) = (number(24), number(32));
    let segments = (headers..).step_by(56).map(|at| (number(at + 8), number(at + 24), number(at + 32)));
    let start = segments.take(8).find_map(|(offset, address, size)| {
        (address..address + size).contains(&entry).then(|| offset + entry - address)
    });
    for (code, cause) in [(b"\xeb\xfe", "no answer within 5 s"), (b"\x0f\x0b", "the VMM exited")] {
        bytes[start.unwrap()..][..2].copy_from_slice(code);
        fs::write(install.path("vmlinux"), &bytes).unwrap();
        let finished = sabotaged(&install, &format!("mount --bind vmlinux {kernel:?}"), "serve");
        assert_eq!(finished.code, Some(69));
        assert_mentions(&finished.stderr, &["KVM is not usable", cause, "bare-metal"]);
    }
}

#[test]
fn serve_refuses_a_bad_config_a_used_state_dir_and_missing_assets() {
    let daemon = Daemon::start();
    let refusal = |install: &Install| {
        let finished = run(&mut install.embercell(&["serve"]));
        assert_eq!(finished.code, Some(1));
        finished.stderr
    };
    assert_mentions(&refusal(&daemon.install), &["another Embercell"]);
    let install = Install::new("lisen = 1\nlisten = '0.0.0.0:0'");
    assert_mentions(&refusal(&install), &["lisen", "allow_plain_http"]);
    assets_with(&install, &["firecracker", "images"]);
    assert_mentions(&refusal(&install), &["no guest kernel", "embercell setup"]);
}

#[test]
fn an_outdated_or_known_bad_firecracker_is_refused() {
    let install = Install::new("");
    let assets = assets_with(&install, &["kernels", "images"]);
    let installed = Install::host_assets().join("firecracker/names/current");
    assert_eq!(
        run(install.embercell(&["setup", "--only", "firecracker", "--firecracker"]).arg(installed)).code,
        Some(0)
    );

    // The gate goes by the version that setup recorded.
    let manifest = assets.join("firecracker/names/current/manifest.json");
    for (version, allow, said) in
        [("1.12.1", false, "allow_outdated_runtime"), ("1.16.1", true, "vsock"), ("1.11.0", true, "1.12")]
    {
        let mut recorded: Value = serde_json::from_slice(&fs::read(&manifest).unwrap()).unwrap();
        recorded["version"] = version.into();
        fs::write(&manifest, recorded.to_string()).unwrap();
        install.configure(&format!("assets_dir = {assets:?}\nallow_outdated_runtime = {allow}"));
        let finished = run(&mut install.embercell(&["serve"]));
        assert_eq!(finished.code, Some(1));
        assert_mentions(&finished.stderr, &[version, said]);
    }
}

#[test]
fn setup_takes_a_release_archive_and_then_has_nothing_to_do() {
    let install = Install::new("");
    assets_with(&install, &["kernels", "images"]);
    let programs = Install::host_assets().join("firecracker/names/current");
    let pack = |names: &str| {
        let rename = r"--transform=s,.*,release-v1-x86_64/&-v1-x86_64,";
        assert_eq!(
            run(install
                .program("tar")
                .args(["czf", "release.tgz", rename, "-C"])
                .arg(&programs)
                .args(names.split(' ')))
            .code,
            Some(0)
        );
        run(&mut install.embercell(&["setup", "--firecracker", "release.tgz"]))
    };
    assert_mentions(&pack("firecracker").stderr, &["no `jailer`"]);
    for finished in [pack("firecracker jailer"), run(&mut install.embercell(&["setup"]))] {
        assert_eq!(finished.code, Some(0));
        assert_mentions(&finished.stderr, &["image is up to date", "kernel is up to date", "Ready"]);
    }
}
