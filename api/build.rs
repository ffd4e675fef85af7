//! Builds the guest agent, statically linked, for the binary to carry.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    // Beside the profiles' folders, so that all of them share one build. Cargo holds a lock on each of those.
    let profile_dir =
        out_dir.ancestors().find(|folder| folder.ends_with("build")).and_then(|build| build.parent());
    let target_dir = profile_dir.and_then(|profile| profile.parent()).unwrap_or(&out_dir).join("guest-agent");

    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--locked", "--package", "embercell-agent", "--profile", "guest", "--target", TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        // An image may have no libc. With an explicit target, this flag spares the proc macros.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        // Under clippy, the inner build would be linted too, and differ from the usual one.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build".into());
    }
    std::fs::copy(target_dir.join(TARGET).join("guest/embercell-agent"), out_dir.join("embercell-agent"))?;
    for input in ["../guest-agent", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    Ok(())
}
