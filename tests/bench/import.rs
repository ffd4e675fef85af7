//! Imports a 1 GB image, against skopeo, umoci and mkfs.erofs in a row. `tests/bench/run` runs it.
#![cfg(test)]

#[allow(dead_code, unused_imports)]
#[path = "../blackbox/fixture/mod.rs"]
mod fixture;

use std::time::Instant;

use fixture::*;

const ROUNDS: usize = 5;
const IMAGE_BYTES: u64 = 1_000_000_000;

/// Its seconds, and the peak MiB of its largest process. The disk is at rest when it begins.
fn measure(install: &Install, script: &str) -> (f64, f64) {
    shell("sync");
    let start = Instant::now();
    let finished = run(install.program("time").args(["--format=%M", "--output=peak", "sh", "-ec", script]));
    assert_eq!(finished.code, Some(0));
    (
        start.elapsed().as_secs_f64(),
        std::fs::read_to_string(install.path("peak")).unwrap().trim().parse::<f64>().unwrap() / 1024.0,
    )
}

fn main() {
    let install = Install::with_own_catalog("");
    let in_folder = |script: &str| shell(&format!("cd {:?}; {script}", install.path("")));
    // Real files, of the sizes and kinds that images have: a copy of `base` in each layer.
    let tree = Install::host_base().1.join("root");
    let bytes: u64 = in_folder(&format!("du -sb {tree:?} | cut -f1")).trim().parse().unwrap();
    let layers = IMAGE_BYTES.div_ceil(bytes);
    in_folder("umoci init --layout layout; umoci new --image layout:big");
    for number in 0..layers {
        in_folder(&format!("umoci insert --image layout:big {tree:?} /copy{number}"));
    }
    let registry = Registry::serve(tempfile::tempdir().unwrap(), install.path("storage"), Value::Null);
    registry.push(&format!("oci:{}:big", install.path("layout").display()), "big");

    let image = registry.of("big");
    let tools = format!(
        "skopeo copy --quiet --src-tls-verify=false docker://{image} oci:copy:big
        umoci unpack --image copy:big bundle; mkfs.erofs --quiet root.erofs bundle/rootfs"
    );
    let mut rounds = [(); ROUNDS].map(|()| {
        let own = measure(&install, &format!("embercell images import --name big {image} 2>/dev/null"));
        install.manage("images remove big");
        let theirs = measure(&install, &tools);
        in_folder("rm -r copy bundle root.erofs");
        (own, theirs)
    });
    rounds.sort_by(|one, other| (one.0.0 / one.1.0).total_cmp(&(other.0.0 / other.1.0)));
    let packed = in_folder("du -sm layout | cut -f1");
    println!(
        "{} MB in {layers} gzip layers of {} MiB in all, by ratio",
        layers * bytes / 1_000_000,
        packed.trim()
    );
    println!("{:>12}{:>12}{:>12}{:>12}{:>8}", "import s", "peak MiB", "tools s", "peak MiB", "ratio");
    for ((seconds, peak), (their_seconds, their_peak)) in rounds {
        println!(
            "{seconds:12.1}{peak:12.0}{their_seconds:12.1}{their_peak:12.0}{:8.2}",
            seconds / their_seconds
        );
    }
}
