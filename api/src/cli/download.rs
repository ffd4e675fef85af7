//! Saves a task's artifacts in a local folder.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use anyhow::{Result, anyhow, ensure};
use embercell_client::Client;
use embercell_types::digest::Hasher;
use embercell_types::record::{Artifact, Task};
use embercell_types::text::printable;
use reqwest::Method;

pub async fn artifacts(client: &Client, task: &Task, folder: &Path) -> Result<()> {
    for omitted in &task.artifacts_omitted {
        eprintln!(
            "embercell: {} was not collected: {}",
            printable(&omitted.path, 200),
            printable(&omitted.reason, 40)
        );
    }
    let mut names = BTreeSet::new();
    let mut failures = 0;
    for artifact in &task.artifacts {
        let saved = match names.insert(artifact.path.trim_start_matches('/')) {
            true => save(client, task, artifact, folder).await,
            false => Err(anyhow!("another artifact was saved under the same name")),
        };
        if let Err(error) = saved {
            eprintln!(
                "embercell: cannot save {}: {}",
                printable(&artifact.path, 200),
                printable(&format!("{error:#}"), 500)
            );
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of the artifacts were not saved in {}", folder.display());
    Ok(())
}

/// An absolute path lands under `folder` too. The file appears whole or not at all.
async fn save(client: &Client, task: &Task, artifact: &Artifact, folder: &Path) -> Result<()> {
    let relative = Path::new(artifact.path.trim_start_matches('/'));
    ensure!(
        relative.components().all(|part| matches!(part, Component::Normal(_))),
        "its name leaves the folder"
    );
    let target = folder.join(relative);
    let parent = target.parent().unwrap_or(folder);
    // The guest chooses the name, and may know of a link here that leads elsewhere.
    let link =
        relative.ancestors().skip(1).find(|part| *part != Path::new("") && folder.join(part).is_symlink());
    ensure!(link.is_none(), "{} is a link", link.unwrap_or(relative).display());
    fs::create_dir_all(parent)?;

    let is_executable = u32::from_str_radix(&artifact.mode, 8).is_ok_and(|mode| mode & 0o100 != 0);
    let permissions = Permissions::from_mode(if is_executable { 0o777 } else { 0o666 });
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(parent)?;
    let request = || client.task_request(Method::GET, task.id, &["artifacts", &artifact.path]);
    let mut response = client.send_through_outage(request).await?;
    let mut hasher = Hasher::default();
    while let Some(bytes) = response.chunk().await? {
        hasher.update(&bytes);
        file.write_all(&bytes)?;
    }
    ensure!(hasher.finish() == artifact.sha256, "its checksum is wrong");
    file.persist(target)?;
    Ok(())
}
