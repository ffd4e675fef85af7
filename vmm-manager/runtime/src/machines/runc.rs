//! An ordinary container, for the benchmark to compare with. No task ever runs in one.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embercell_policy::config::mib_to_bytes;
use embercell_sys::cgroup::Limits;
use embercell_sys::error::{IoContext, unless_missing};
use embercell_sys::threads::blocking;
use embercell_types::text::printable;
use serde_json::{Value, json};
use tokio::process::Command;

use super::priority::Priority;
use super::resources::HostAllocator;

const DEADLINE: Duration = Duration::from_secs(60);

/// Times `runc run` with its default spec. Returns `None` if runc is not installed.
pub async fn time_run(
    allocator: &Arc<HostAllocator>,
    tree: &Path,
    argv: &[String],
) -> io::Result<Option<Duration>> {
    let limits = Limits {
        cpus: embercell_sys::host::cpus(),
        memory_bytes: mib_to_bytes(512),
        burst_bytes: None,
        threads: 512,
    };
    let allocator = Arc::clone(allocator);
    let resources = blocking(move || allocator.create(limits, Priority::high())).await?;
    let runc = async |arguments: &[&str]| {
        let mut command = Command::new("runc");
        command
            .arg("--root")
            .arg(resources.folder.join("state"))
            .args(arguments)
            .current_dir(&resources.folder);
        let output = tokio::time::timeout(DEADLINE, command.stdin(Stdio::null()).kill_on_drop(true).output())
            .await??;
        let complaint = printable(&String::from_utf8_lossy(&output.stderr), 500);
        if output.status.success() {
            Ok(())
        } else {
            Err(io::Error::other(format!("runc failed: {complaint}")))
        }
    };
    let Some(()) = unless_missing(runc(&["spec"]).await)? else { return Ok(None) };
    let path = resources.folder.join("config.json");
    let mut spec: Value = serde_json::from_slice(&tokio::fs::read(&path).await.at("read", &path)?)?;
    spec["root"] = json!({"path": tree, "readonly": true});
    (spec["process"]["args"], spec["process"]["terminal"]) = (json!(argv), json!(false));
    spec["linux"]["cgroupsPath"] = json!(Path::new("/").join(resources.cgroup.name()));
    tokio::fs::write(&path, spec.to_string()).await.at("write", &path)?;

    let began = Instant::now();
    runc(&["run", &resources.id]).await?;
    let took = began.elapsed();
    let gone = resources.gone();
    drop(resources);
    gone.await;
    Ok(Some(took))
}
